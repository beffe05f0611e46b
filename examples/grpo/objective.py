"""GRPO's advantages and loss, with NeMo-RL's definitions and defaults.

A token has four log-probabilities: `gen` from the generator that sampled it, `prev` from the trainer before this
step's updates, `cur` from the trainer now, and `ref` from the frozen model that training began with.
"""

from __future__ import annotations

import math

import torch
from settings import Settings
from torch import Tensor


def advantages(rewards: Tensor) -> Tensor:
    """Compares each of `rewards` [prompts, replies] with the *other* replies to its prompt."""
    prompts, replies = rewards.shape
    if replies == 1:
        return torch.zeros_like(rewards)
    not_itself = ~torch.eye(replies, dtype=torch.bool, device=rewards.device)
    others = rewards.unsqueeze(1).expand(-1, replies, -1)[:, not_itself].view(prompts, replies, replies - 1)
    gain = rewards - others.mean(2)
    if replies == 2:
        return gain
    # Not `std > 0`: rounding can leave equal rewards a tiny deviation, and dividing by it would swamp the step.
    differ = others.amax(2) > others.amin(2)
    return torch.where(differ, gain / (others.std(2) + 1e-6), gain)


def token_losses(
    cur: Tensor, prev: Tensor, gen: Tensor, ref: Tensor, advantage: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the KL estimate within it. Their sums are to be divided by all ranks' count of tokens."""
    ratio = (cur - prev).exp()
    clipped = ratio.clamp(1 - settings.ratio_clip_min, 1 + settings.ratio_clip_max)
    loss = torch.maximum(-advantage * ratio, -advantage * clipped)
    if settings.ratio_clip_c is not None:
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * settings.ratio_clip_c), loss)
    if settings.importance_correction:
        loss = loss * (prev - gen).exp()

    gap = (ref - cur).clamp(-20, 20)
    # The last factor is 1. Its gradient accounts for the tokens having been drawn from the policy that is trained.
    kl = (gap.exp() - 1 - gap).clamp(-10, 10) * (cur - cur.detach()).exp()
    return loss + settings.kl_penalty * kl, kl


def mismatches(gen: Tensor, prev: Tensor) -> dict[str, Tensor]:
    """For each token, how far generator and trainer disagree. Ideally the first is 1, and the others are 0."""
    middle = torch.logaddexp(gen, prev) - math.log(2)
    return {
        "token_mult_prob_error": (gen - prev).abs().exp(),
        "gen_kl_error": _k3(prev - gen),
        "policy_kl_error": _k3(gen - prev),
        "js_divergence_error": (_k3(prev - middle) + _k3(gen - middle)) / 2,
    }


def _k3(log_ratio: Tensor) -> Tensor:
    return log_ratio.expm1() - log_ratio
