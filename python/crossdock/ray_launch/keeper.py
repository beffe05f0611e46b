"""Runs one rank, and sees to it that nothing of the rank outlives it.

Run as a script, with the descriptor on which to report. Standard input brings one line of JSON that describes the rank,
and is then a lifeline: the rank is stopped when it closes, as it also does when the agent is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
#: Between SIGTERM and SIGKILL.
_PATIENCE_SECONDS = 2
_CANNOT_START = 4


def _run(command: list[str], variables: dict[str, str], folder: str | None) -> tuple[int, bool]:
    """The rank's status, and whether it was stopped."""
    wake_up, wakes = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakes)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        rank = subprocess.Popen(command, env=variables, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return _CANNOT_START, False

    while rank.poll() is None:
        ready = select.select([sys.stdin, wake_up], [], [])[0]
        told_to_stop = sys.stdin in ready or any(number != signal.SIGCHLD for number in os.read(wake_up, 256))
        if told_to_stop and rank.poll() is None:
            os.killpg(rank.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.wait(_PATIENCE_SECONDS)
            rank.kill()
            return rank.wait(), True
    return rank.wait(), False


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _kill_descendants() -> None:
    """Orphans come to this process, even from sessions of their own, so each round brings the next generation."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in _children():
                    os.kill(child, signal.SIGKILL)
                time.sleep(0.01)


def main(report: int) -> None:
    # Ray kills an exiting actor's children and its process group. The keeper has work left then, so it is in neither.
    if os.fork():
        os._exit(0)
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    request = sys.stdin.buffer.readline()
    if not request.endswith(b"\n"):
        return
    try:
        status, stopped = _run(**json.loads(request))
        ended = time.monotonic()
    finally:
        _kill_descendants()
    with contextlib.suppress(BrokenPipeError):
        os.write(report, json.dumps({"status": status, "stopped": stopped, "ended": ended}).encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
