"""GRPO on Python floats, one reply and one token at a time."""

import math
from fractions import Fraction


def advantages(rewards):
    result = []
    for index, reward in enumerate(rewards):
        others = [Fraction(other) for other in rewards[:index] + rewards[index + 1 :]]
        if not others:
            return [0.0]
        mean = sum(others) / len(others)
        variance = sum((other - mean) ** 2 for other in others) / (len(others) - 1) if len(others) > 1 else 0
        gain = float(Fraction(reward) - mean)
        result.append(gain / (math.sqrt(variance) + 1e-6) if variance > 0 else gain)
    return result


def token_loss(cur, prev, gen, ref, advantage, low=0.2, high=0.2, cap=None, beta=0.3, correct=False):
    """The loss, and its derivative by `cur`, worked out by hand."""
    ratio = math.exp(cur - prev)
    if advantage > 0 and ratio > 1 + high:
        loss, slope = -advantage * (1 + high), 0
    elif advantage < 0 and ratio < 1 - low:
        loss, slope = -advantage * (1 - low), 0
    elif advantage < 0 and cap is not None and ratio > cap:
        loss, slope = -advantage * cap, 0
    else:
        loss = slope = -advantage * ratio
    weight = math.exp(prev - gen) if correct else 1

    gap = max(-20, min(20, ref - cur))
    kl, kl_slope = math.exp(gap) - 1 - gap, 1 - math.exp(gap)
    if kl > 10:
        kl, kl_slope = 10, 0
    # The factor exp(cur - stopgrad(cur)) adds the estimate itself to its slope.
    return weight * loss + beta * kl, weight * slope + beta * (kl_slope + kl)
