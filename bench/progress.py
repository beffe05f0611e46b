"""One line on standard error that says how far a run has come. It is written only to a terminal."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_BAR_COLUMNS = 20


class Progress:
    """Draws only when it is told to, so that nothing runs beside a measurement."""

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started = time.monotonic()
        self._stage = ""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Heads the line with `name`, and erases it at the end, before anything else is printed."""
        self._stage = name
        try:
            yield
        finally:
            self._draw("")

    def show(self, what: str, done: int, total: int) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        bar = "#" * (_BAR_COLUMNS * done // total)
        self._draw(f"{minutes}:{seconds:02} {self._stage} [{bar:.<{_BAR_COLUMNS}}] {what}")

    def _draw(self, line: str) -> None:
        if self._enabled:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{line[: columns - 1]}", end="", file=sys.stderr, flush=True)
