"""The frame around every call: its turn on the engine, its stream, and the wording of its errors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from crossdock.engine import record_stream
from crossdock.errors import Error
from deep_ep._adapter import checks
from deep_ep._adapter.link import Link
from deep_ep.utils.event import EventHandle, EventOverlap


class Call:
    """A context in which to check the arguments, `start`, call the engine and `finish`.

    Whatever may raise before the engine's first call goes in `try: ... except Exception as error: call.refuse(error)`.
    Otherwise the other ranks would wait for this one. `names` maps the engine's terms in errors to DeepEP's.
    """

    __slots__ = ("_asynchronous", "_caller", "_grad", "_names", "done", "link")

    def __init__(self, link: Link, names: Mapping[str, str]) -> None:
        self.link = link
        #: After `finish`, if the call was asynchronous.
        self.done: EventHandle | None = None
        self._names = names
        self._asynchronous = False
        self._caller: torch.cuda.Stream | None = None

    def __enter__(self) -> Call:
        self.link.lock.acquire()
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if self._caller is not None:
                if error is not None:
                    # The caller gets no event, and may reuse its inputs.
                    self._caller.wait_stream(torch.cuda.current_stream(self.link.device))
                torch.cuda.set_stream(self._caller)
        finally:
            torch._C._set_grad_enabled(self._grad)
            self.link.lock.release()
        if isinstance(error, Error):
            reword(error, self._names)

    def refuse(self, error: Exception) -> NoReturn:
        self.link.engine.refuse(error)

    def start(self, asynchronous: object, *events: object, inputs: tuple[object, ...] = ()) -> None:
        """What follows runs after `events`: on the communication stream if `asynchronous`, else on the current one."""
        self._asynchronous = bool(asynchronous)
        handles = [handle for handle in map(_handle_of, events) if handle is not None]
        if self.link.on_host:
            return
        stream = self.link.engine.comm_stream
        if self._asynchronous and stream is not None:
            self._caller = torch.cuda.current_stream(self.link.device)
            if not events or _handle_of(events[0]) is None:
                stream.wait_stream(self._caller)
            _record(inputs, stream)
            torch.cuda.set_stream(stream)
        for handle in handles:
            handle.current_stream_wait()

    def finish(self, *outputs: object) -> EventOverlap:
        if self._caller is not None:
            _record(outputs, self._caller)
        if self._asynchronous:
            self.done = EventHandle()
        return EventOverlap(self.done)


def reword(error: Error, names: Mapping[str, str]) -> None:
    if names:
        terms = "|".join(sorted(names, key=len, reverse=True))
        error.args = (re.sub(rf"\b({terms})\b", lambda match: names[match[0]], str(error)),)


def _handle_of(event: object) -> EventHandle | None:
    while isinstance(event, EventOverlap):
        event = event.event
    if event is None or isinstance(event, EventHandle):
        return event
    raise TypeError(f"previous_event is {checks.describe(event)}; give what capture() or an earlier call returned")


def _record(values: tuple[object, ...] | list[object], stream: torch.cuda.Stream) -> None:
    for value in values:
        if isinstance(value, Tensor):
            record_stream(value, stream)
        elif isinstance(value, tuple | list):
            _record(value, stream)
