"""What the ranks saw in a step, and whether that is healthy. NaN fails every test."""

from __future__ import annotations

import hashlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LOSS_SPREAD_LIMIT = 1e-2
#: For tokens and gradients. BF16 holds under three digits, and a GPU's atomic sums round differently on each rank.
DETAIL_SPREAD_LIMITS = {"fp32": 1e-2, "bf16": 1e-1}


class Reading(NamedTuple):
    """One rank's. Gradients are from before they are averaged, and checksums from before the step."""

    token_losses: list[float]
    gradient_norm: float
    expert_gradient_norm: float
    replica_checksums: dict[str, int]
    expert_checksums: dict[str, int]
    seconds: float

    @property
    def loss(self) -> float:
        return sum(self.token_losses) / len(self.token_losses)


def digest_of(values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


def _spread(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values) - min(values)


@dataclass
class Figures:
    """A line of the log. All but the time repeat bit for bit in a deterministic run."""

    step: int
    loss: float
    loss_spread: float
    #: The mean over tokens of each one's spread. Errors that cancel in the loss add up here.
    token_spread: float
    gradient_norm: float
    #: As a share of the norm.
    gradient_spread: float
    expert_gradient_norm: float
    #: Of every rank's loss of every token, and of every rank's weights.
    losses_digest: str
    weights_digest: str
    step_seconds: float


class Step:
    def __init__(self, number: int, readings: list[Reading]) -> None:
        self._readings = readings
        losses, norms = [each.loss for each in readings], [each.gradient_norm for each in readings]
        tokens = [_spread(token) for token in zip(*(each.token_losses for each in readings), strict=True)]
        norm = sum(norms) / len(norms)
        self.figures = Figures(
            step=number,
            loss=sum(losses) / len(losses),
            loss_spread=_spread(losses),
            token_spread=sum(tokens) / len(tokens),
            gradient_norm=norm,
            gradient_spread=_spread(norms) / (norm or 1),
            expert_gradient_norm=math.hypot(*(each.expert_gradient_norm for each in readings)),
            losses_digest=digest_of([each.token_losses for each in readings]),
            weights_digest=digest_of([(each.replica_checksums, each.expert_checksums) for each in readings]),
            step_seconds=max(each.seconds for each in readings),
        )

    def find_problem(self, ep: int, dtype: str) -> str | None:
        """The likeliest cause first: unequal weights would explain unequal losses, and those unequal gradients."""
        problem = self._unequal_weights(ep) or self._not_finite() or self._disagreement(DETAIL_SPREAD_LIMITS[dtype])
        return problem and f"step {self.figures.step}: {problem}"

    def _unequal_weights(self, ep: int) -> str | None:
        ranks = range(len(self._readings))
        replicas = {rank: self._readings[rank].replica_checksums for rank in ranks}
        copies = [{rank: self._readings[rank].expert_checksums for rank in ranks[first::ep]} for first in range(ep)]
        for group in (replicas, *copies):
            for name in group[min(group)]:
                sums = {rank: checksums[name] for rank, checksums in group.items()}
                usual = statistics.mode(sums.values())
                if odd := [rank for rank, value in sums.items() if value != usual]:
                    other = next(rank for rank in sums if rank not in odd)
                    cause = "were not made equal at the start" if self.figures.step == 1 else "have drifted apart"
                    return f"rank {odd[0]}'s {name} differs from rank {other}'s, so the replicas {cause}"
        return None

    def _not_finite(self) -> str | None:
        for field in ("loss", "gradient_norm", "expert_gradient_norm"):
            for rank, reading in enumerate(self._readings):
                if not math.isfinite(value := getattr(reading, field)):
                    return f"rank {rank}'s {field.replace('_', ' ')} is {value}"
        return None

    def _disagreement(self, detail_limit: float) -> str | None:
        figures, readings = self.figures, self._readings
        for what, spread, limit, values in (
            ("the loss", figures.loss_spread, LOSS_SPREAD_LIMIT, [[each.loss] for each in readings]),
            ("the tokens' losses", figures.token_spread, detail_limit, [each.token_losses for each in readings]),
            ("the gradient's norm", figures.gradient_spread, detail_limit, [[each.gradient_norm] for each in readings]),
        ):
            if not spread < limit:
                return f"the ranks differ in {what} by {spread:.3g}, and the limit is {limit:g}{_outlier(values)}"
        return None


def _outlier(values_of_rank: list[list[float]]) -> str:
    """Of two ranks, neither is the odd one."""
    if len(values_of_rank) < 3:
        return ""
    medians = [statistics.median(column) for column in zip(*values_of_rank, strict=True)]
    distances = [math.dist(values, medians) for values in values_of_rank]
    return f"; rank {distances.index(max(distances))} is the farthest from the rest"


def find_no_progress(first: Figures, last: Figures) -> str | None:
    if last.loss < first.loss:
        return None
    return (
        f"the loss did not fall: it was {first.loss:.6g} in step {first.step} and {last.loss:.6g} in step {last.step}"
    )
