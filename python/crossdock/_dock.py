"""The engine behind an Exchange, shared by eager calls, operators and backward passes.

A backward pass is collective too, and a rank that skipped it would leave the others waiting. So every call carries a
tag on which the ranks must agree: a forward call says which gradients it will want, and a backward call says which
forward call it belongs to.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock.engine import Engine, Group, ReductionLike
from crossdock.errors import Error, InvalidArgumentError, MismatchError

#: The bits of a forward call's tag.
WANTS_ROWS = 1
WANTS_WEIGHTS = 2
#: A backward call's tag is the number of its forward call, from 1, times this.
BACKWARD_TAG = 4

_TAGS = re.compile(r"disagree about tag: rank (\d+) has (\d+), but rank (\d+) has (\d+)")
_MOVE = "to move the exchange, give every rank's x on the new device"


class Dock:
    __slots__ = ("calls", "engine", "group", "movable", "on_host", "options", "reduction")

    def __init__(
        self, group: dist.ProcessGroup | Group | None, reduction: ReductionLike, movable: bool, options: dict[str, Any]
    ) -> None:
        self.engine = Engine(group, **options)
        self.on_host = self.engine.device.type == "cpu"
        self.group = group
        self.options = options
        self.reduction = reduction
        self.movable = movable
        #: Collective calls so far, failed ones included, so that all ranks count alike.
        self.calls = 0

    def next_call(self) -> Engine:
        self.calls += 1
        return self.engine

    def follow(self, x: object) -> None:
        """Before a dispatch: moves to the device of `x` if all ranks want to, and fails on all if only some do."""
        if not self.movable or not isinstance(x, Tensor) or (self.on_host and x.is_cpu):
            return
        if x.device != self.engine.device and (x.is_cuda or x.is_cpu):
            self._move(x.device)

    def _move(self, device: torch.device) -> None:
        # The ranks vote through the engine, whose calls cannot hang: a refusal names all ranks that refused.
        old = self.engine
        try:
            old.refuse(f"x is on {device}, but the exchange is on {old.device}; {_MOVE}")
        except InvalidArgumentError as error:
            if not self._is_vote(error):
                self.calls += 1
                raise
        self._forget_vote()
        try:
            old.barrier()
        except Error:
            self.calls += 1
            raise
        self.options.update(num_experts=None, placement=old.placement, timeout=old.timeout, device=device)
        self.engine = Engine(self.group, **self.options)
        self.engine.profiling = old.profiling
        self.on_host = device.type == "cpu"

    def _is_vote(self, error: Error) -> bool:
        return len(error.ranks) == self.engine.size and _MOVE in str(error)

    def _forget_vote(self) -> None:
        """On a GPU the vote's refusal would fail every later call."""
        with suppress(InvalidArgumentError):
            self.engine.synchronize()

    def refuse(self, reason: str | Exception) -> NoReturn:
        try:
            self.next_call().refuse(reason)
        except Error as error:
            self.fail(error, reason)

    def fail(self, error: Error, reason: str | Exception = "its arguments are wrong") -> NoReturn:
        """Raises a call's error, in terms of autograd if it is about tags."""
        if self._is_vote(error):
            # The ranks that want to move took this rank's refusal for a vote, and wait in their barrier.
            self._forget_vote()
            self.engine.refuse(reason)
        tags = _TAGS.search(str(error)) if isinstance(error, MismatchError) else None
        if tags is None:
            raise error
        rank, tag, other_rank, other_tag = map(int, tags.groups())
        if max(tag, other_tag) < BACKWARD_TAG:
            remedy = "give all ranks the same grad mode and the same requires_grad, also on tensors with no rows"
        else:
            remedy = "on every rank, run backward through the same dispatches and combines"
        message = f"rank {rank} {_describe(tag)}, but rank {other_rank} {_describe(other_tag)}; {remedy}"
        raise MismatchError(f"the ranks disagree about gradients: {message}", error.ranks) from None


def _describe(tag: int) -> str:
    if tag >= BACKWARD_TAG:
        return f"is in the backward pass of call {tag // BACKWARD_TAG}"
    wanted = ("no input", "the rows (x) alone", "the weights alone", "the rows (x) and the weights")[tag]
    return f"requires grad for {wanted}"
