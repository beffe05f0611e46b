"""What all ranks of a run are given."""

from __future__ import annotations

from dataclasses import dataclass

EXPERTS = 8


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    prompts_per_step: int = 32
    replies_per_prompt: int = 16
    #: A step's replies are split into this many batches. From the second on, the ratio is no longer 1.
    updates_per_step: int = 2
    learning_rate: float = 1e-3
    max_grad_norm: float = 1.0
    generator_dtype: str = "float32"

    ratio_clip_min: float = 0.2
    ratio_clip_max: float = 0.2
    #: Above 1. Caps the loss of a token with a negative advantage A at -A times this.
    ratio_clip_c: float | None = None
    #: The reference is almost uniform, so this keeps replies varied. With less, some prompts settle on a wrong one.
    kl_penalty: float = 0.3
    #: Weighs each token's clipped loss by exp(prev - gen).
    importance_correction: bool = False
