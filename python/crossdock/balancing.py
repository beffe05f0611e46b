"""Placements that even out the ranks' loads, and the file that `crossdock balance` keeps them in."""

from __future__ import annotations

import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch

from crossdock import _native
from crossdock.engine import Engine, Placement
from crossdock.errors import InvalidArgumentError

if TYPE_CHECKING:
    from crossdock.exchange import Exchange

__all__ = ["Balanced", "balance", "gather_loads", "load_placement", "save_placement"]

_Layer = TypeVar("_Layer", bound=int | str)


@dataclass(frozen=True)
class Balanced:
    placement: Placement
    #: Per rank: the sum of its experts' loads.
    rank_loads: list[int]
    max_load: int
    #: No placement with such numbers of experts per rank has a lower `max_load`.
    lower_bound: int
    #: The most by which `max_load` can exceed the best possible, as a share of it. At 0 the placement is proven best.
    gap: float


def gather_loads(exchange: Exchange | Engine) -> list[int]:
    """Every rank's `statistics().expert_loads`, added up. Collective, over the group that the exchange was built on."""
    engine = exchange if isinstance(exchange, Engine) else exchange.engine
    group = engine._group
    if engine.size != group.size:
        raise InvalidArgumentError(
            f"rank {engine.rank}, gather_loads: the exchange has shrunk to {engine.size} of its group's {group.size} "
            "ranks; add up statistics().expert_loads over a group of the survivors"
        )
    parts = group.all_gather(array("q", engine.statistics().expert_loads).tobytes())
    return torch.frombuffer(bytearray().join(parts), dtype=torch.int64).view(group.size, -1).sum(0).tolist()


def balance(
    expert_loads: Sequence[int] | torch.Tensor, ranks: int, *, max_experts_per_rank: int | None = None
) -> Balanced:
    """A placement whose busiest rank has as little load as can be found; the default one, unless another is better.

    The result depends on the arguments alone, so every rank can compute it for itself.

    Args:
        expert_loads: How often each expert is chosen, as from `gather_loads`.
        max_experts_per_rank: Lets ranks own different numbers of experts, up to this many. Without it each rank owns
            as many as by default, and so needs no more memory for weights.
    """
    loads = expert_loads.tolist() if isinstance(expert_loads, torch.Tensor) else expert_loads
    return Balanced(*_native.balance(loads, ranks, max_experts_per_rank))


def load_placement(path: str | os.PathLike[str], layer: int | str | None = None) -> Placement:
    """Reads a file from `crossdock balance` or `save_placement`. `layer` is needed if it has several placements."""
    return _native.load_placement(os.fsencode(path), layer)


def save_placement(path: str | os.PathLike[str], placement: Placement | Mapping[_Layer, Placement]) -> None:
    """Writes one placement, or one for each layer. The file is replaced atomically."""
    _native.save_placements(os.fsencode(path), dict(placement) if isinstance(placement, Mapping) else {None: placement})
