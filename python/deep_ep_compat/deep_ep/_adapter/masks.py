"""V1's rank masks, which are local to each rank."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

from crossdock.engine import Engine
from crossdock.errors import BrokenExchangeError
from deep_ep._adapter.link import Link, gather
from deep_ep._adapter.processes import Process

_Result = TypeVar("_Result")

#: Keeps a vote from pairing with a dispatch.
_VOTE_TAG = 1


class Masks:
    """What the caller has asked for, on top of the ranks that the engine has given up on. Building one is collective.

    The engine cuts a masked rank off, and only a rebuild among all ranks brings it back. So requests are just noted,
    and take effect in the next call outside a capture, where the host may wait.
    """

    def __init__(self, link: Link) -> None:
        self._set: set[int] = set()
        #: Since the last call.
        self._lifted: set[int] = set()
        #: Lifted earlier, and left out until the other masks are lifted too.
        self._waiting: set[int] = set()
        self._processes = [Process(*each) for each in gather(link, Process.current())]

    def update(self, rank: int, masked: bool) -> None:
        (self._set if masked else self._lifted).add(rank)
        (self._lifted if masked else self._set).discard(rank)
        self._waiting.discard(rank)

    def current(self, engine: Engine) -> set[int]:
        return self._set | (set(engine.masked_ranks) - self._lifted)

    def apply(self, engine: Engine) -> None:
        if self._set and (fresh := self._set - {engine.rank, *engine.masked_ranks}) and not _is_capturing(engine):
            engine.mask(fresh)

    def may_rejoin(self, engine: Engine) -> bool:
        """Whether the caller has just lifted the last mask, which says that all ranks are there again."""
        return bool(self._lifted) and self.current(engine) <= self._waiting

    def run(self, engine: Engine, call: Callable[[], _Result]) -> _Result:
        """Makes a masked `call` that needs no earlier route. If `may_rejoin`, it must block until it has finished."""
        if _is_capturing(engine):
            return call()
        if not self.may_rejoin(engine):
            if self._lifted:
                self._waiting |= self._lifted.intersection(engine.masked_ranks)
                self._lifted.clear()
            self.apply(engine)
            return call()

        # The vote comes first: if it fails on another rank's bad input, the next call votes again.
        hopeless = bool(engine.masked_ranks) and self._vote(engine)
        self._lifted.clear()
        self._waiting.clear()
        if not engine.masked_ranks:
            # Either nobody was cut off, or this rank was. It learns which by trying.
            with contextlib.suppress(BrokenExchangeError):
                return call()
            hopeless = self._sees_an_exit(engine)
        if not hopeless:
            # If some rank is still missing, the old exchange goes on without it.
            with contextlib.suppress(BrokenExchangeError):
                engine.rebuild()
        return call()

    def _sees_an_exit(self, engine: Engine) -> bool:
        return any(process.has_exited(self._processes[engine.rank]) for process in self._processes)

    def _vote(self, engine: Engine) -> bool:
        """Whether any rank that is left sees that one has exited. A rebuild would then block, and spoil the group."""
        seen = self._sees_an_exit(engine)
        everyone = torch.arange(engine.size, device=engine.device).expand(int(seen), -1).contiguous()
        try:
            return engine.dispatch(everyone, everyone, masked=True, tag=_VOTE_TAG).route.rows > 0
        except BrokenExchangeError:
            return seen


def _is_capturing(engine: Engine) -> bool:
    return engine.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
