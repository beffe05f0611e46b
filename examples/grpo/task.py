"""The multiplication table. The prompt "7*8=" wants the reply "56.", where the full stop ends the reply."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean

ALPHABET = "0123456789.*="
STOP = ALPHABET.index(".")
MAX_REPLY = 3

ANSWERS = {f"{a}*{b}=": f"{a * b}." for a in range(2, 10) for b in range(2, 10)}
PROMPTS = list(ANSWERS)


def encode(text: str) -> list[int]:
    return [ALPHABET.index(character) for character in text]


def decode(tokens: Iterable[int]) -> str:
    """The text up to and including its first full stop."""
    text, stop, _ = "".join(ALPHABET[token] for token in tokens).partition(".")
    return text + stop


def reward(prompt: str, reply: str) -> float:
    """The share of the answer that the reply gets right before its first mistake."""
    answer = ANSWERS[prompt]
    return sum(reply.startswith(answer[:end]) for end in range(1, len(answer) + 1)) / len(answer)


def best_constant_reward() -> float:
    """The most that one reply to all prompts earns on average. No reply does better than the answer it starts like."""
    return max(fmean(reward(prompt, reply) for prompt in PROMPTS) for reply in ANSWERS.values())
