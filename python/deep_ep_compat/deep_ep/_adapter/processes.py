"""Telling whether another rank's process has exited, which only its own machine can see."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    #: The kernel's boot and the namespace in which `pid` counts. Empty if /proc does not tell.
    scope: str
    pid: int
    #: Tells it from a later process with the same number.
    started: str | None

    @staticmethod
    def current() -> Process:
        try:
            scope = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
            # As /proc counts, which may belong to an outer namespace.
            scope += str(os.stat("/proc").st_dev)
            pid = int(os.readlink("/proc/self"))
            return Process(scope, pid, _start_of(pid))
        except OSError:
            return Process("", 0, None)

    def has_exited(self, observer: Process) -> bool:
        """False if `observer` cannot tell."""
        try:
            return bool(self.scope) and self.scope == observer.scope and _start_of(self.pid) != self.started
        except OSError:
            return False


def _start_of(pid: int) -> str | None:
    """None if it has exited, whether or not its parent has noticed."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
