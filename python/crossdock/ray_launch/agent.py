"""The Ray actor that starts and watches the ranks of one worker."""

from __future__ import annotations

import json
import os
import random
import selectors
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from crossdock.ray_launch.variables import OWN_VARIABLES

OUTPUT, LOG, _REPORT = range(3)

#: Above Ray's workers, and below the ports that Linux gives to outgoing connections in the meantime.
_PORTS = range(20000, 29000)
_HEARTBEAT_SECONDS = 0.5
_BATCH_SECONDS = 0.05


@dataclass
class News:
    """What has happened since the last poll. Times are on the worker's monotonic clock."""

    #: Rank, OUTPUT or LOG, and bytes.
    text: list[tuple[int, int, bytes]] = field(default_factory=list)
    #: Rank, status (None if its keeper was killed), whether it was stopped, and when.
    endings: list[tuple[int, int | None, bool, float]] = field(default_factory=list)
    #: No rank is left, nor any output.
    finished: bool = False
    now: float = 0


class Agent:
    def __init__(self) -> None:
        self._pipes = selectors.DefaultSelector()
        self._lifelines: list[IO[bytes]] = []
        self._running = 0

    def has_folder(self, folder: str) -> bool:
        return os.path.isdir(folder)

    def finds(self, program: str, variables: Mapping[str, str], folder: str | None) -> bool:
        path = os.path.join(folder or "", program) if os.sep in program else program
        return shutil.which(path, path=variables.get("PATH")) is not None

    def free_ports(self, host: str) -> tuple[int, int]:
        free = (port for port in random.sample(_PORTS, len(_PORTS)) if _is_free(host, port))
        return next(free), next(free)

    def start(self, command: list[str], ranks: Mapping[int, Mapping[str, str]], folder: str | None) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in OWN_VARIABLES}
        inherited.setdefault("PYTHONUNBUFFERED", "1")
        for rank, variables in ranks.items():
            # Only rank 0's standard output is the job's.
            kinds = (OUTPUT, LOG, _REPORT) if rank == 0 else (LOG, _REPORT)
            ends = {}
            for kind in kinds:
                ours, ends[kind] = os.pipe()
                self._pipes.register(ours, selectors.EVENT_READ, (rank, kind))
            keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(ends[_REPORT])],
                stdin=subprocess.PIPE,
                stdout=ends.get(OUTPUT, ends[LOG]),
                stderr=ends[LOG],
                pass_fds=[ends[_REPORT]],
            )
            for end in ends.values():
                os.close(end)
            assert keeper.stdin is not None
            self._lifelines.append(keeper.stdin)
            self._running += 1
            request = {"command": command, "variables": {**inherited, **variables}, "folder": folder}
            keeper.stdin.write(json.dumps(request).encode() + b"\n")
            keeper.stdin.flush()
            keeper.wait()  # It forks at once.

    def poll(self, stop: bool) -> News:
        """Returns soon after there is news, or after a heartbeat without any."""
        while stop and self._lifelines:
            with suppress(BrokenPipeError):
                self._lifelines.pop().close()
        news = News()
        deadline = time.monotonic() + _HEARTBEAT_SECONDS
        while not news.finished and (left := deadline - time.monotonic()) > 0:
            ready = self._pipes.select(left if self._running else 0)
            news.finished = not ready and not self._running
            for key, _ in ready:
                self._read(key.fd, *key.data, news=news)
                deadline = min(deadline, time.monotonic() + _BATCH_SECONDS)
        news.now = time.monotonic()
        return news

    def _read(self, pipe: int, rank: int, kind: int, *, news: News) -> None:
        data = os.read(pipe, 1 << 16)
        if kind != _REPORT and data:
            news.text.append((rank, kind, data))
            return
        self._pipes.unregister(pipe)
        os.close(pipe)
        if kind == _REPORT:
            unreported = {"status": None, "stopped": False, "ended": time.monotonic()}
            report: dict[str, Any] = json.loads(data) if data else unreported
            news.endings.append((rank, report["status"], report["stopped"], report["ended"]))
            self._running -= 1


def _is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        try:
            probe.bind((host, port))
        except OSError:
            return False
    return True
