"""Parses, connects, runs and prints."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from crossdock.ray_launch import report
from crossdock.ray_launch.options import Options, parse, split
from crossdock.ray_launch.result import FAIL, UNAVAILABLE, USAGE, LaunchError, Verdict

_KEPT_OUTPUT_BYTES = 16 << 20
#: As in shells, a job that a signal ended has this code plus the signal's number.
_SIGNALLED = 128


class _Console:
    """Standard output holds rank 0's and nothing else or, with --json, one object."""

    def __init__(self, json: bool) -> None:
        self.options: Options | None = None
        self._json = json
        self._kept = bytearray()
        self._output = os.fdopen(os.dup(1), "wb")
        self._finishing = threading.Lock()

    def say(self, message: str) -> None:
        print(f"ray_launch: {message}", file=sys.stderr, flush=True)

    def write_output(self, data: bytes) -> None:
        if self._json:
            self._kept += data
            del self._kept[:-_KEPT_OUTPUT_BYTES]
        else:
            self._write(data)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._output.write(data)
            self._output.flush()

    def finish(self, verdict: Verdict) -> NoReturn:
        """Does not wait for Ray to shut down, which can take a minute if the cluster has gone."""
        self._finishing.acquire()
        print(report.as_text(verdict), file=sys.stderr, flush=True)
        if self._json:
            self._write(report.as_json(verdict, self.options, self._kept.decode(errors="replace")).encode() + b"\n")
        if verdict.exit_code > _SIGNALLED:
            signal.signal(verdict.exit_code - _SIGNALLED, signal.SIG_DFL)
            signal.raise_signal(verdict.exit_code - _SIGNALLED)
        os._exit(verdict.exit_code)


def _prepare_log_dir(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("rank-*.log")):
            raise LaunchError(USAGE, f"--log-dir {folder} holds another job's logs; choose another folder")
        (folder / "rank-0.log").touch()
    except OSError as error:
        raise LaunchError(USAGE, f"--log-dir {folder}: {error.strerror}; choose another folder") from error


def _launch(options: Options, console: _Console) -> Verdict:
    if options.log_dir is not None:
        _prepare_log_dir(options.log_dir)
    # Under `uv run`, Ray would upload this folder and build the project on every worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        from crossdock.ray_launch.cluster import connect
        from crossdock.ray_launch.job import Job
    except ImportError as error:
        raise LaunchError(UNAVAILABLE, f"{error}; install the cluster's version of Ray") from error

    console.say(", ".join(f"{name} {it['value']} ({it['origin']})" for name, it in options.settings.items()))
    deadline = time.monotonic() + options.join_timeout
    # Ray has no timeout for this, and keeps trying for many minutes.
    silence = f"no Ray cluster answered at {options.address} within {options.join_timeout:g} s; check --address"
    watchdog = threading.Timer(options.join_timeout, console.finish, [Verdict(UNAVAILABLE, silence)])
    watchdog.start()
    connect(options.address)
    watchdog.cancel()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would exit with a code of its own.
    job = Job(options, deadline, console.say)

    def interrupt(number: int, _: object) -> None:
        job.interrupt(LaunchError(_SIGNALLED + number, f"interrupted by {signal.Signals(number).name}"))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    return job.run(console.write_output)


def main(arguments: Sequence[str]) -> NoReturn:
    # Until ranks run there is nothing to clean up, and Ray's waits can be deaf to KeyboardInterrupt.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    console = _Console(json="--json" in split(arguments)[0])
    try:
        console.options = parse(arguments, os.environ)
        os.dup2(2, 1)  # Ray prints some of its notices to standard output.
        verdict = _launch(console.options, console)
    except LaunchError as error:
        verdict = Verdict(error.exit_code, str(error))
    except Exception as error:
        verdict = Verdict(FAIL, f"{type(error).__name__}: {error}")
    console.finish(verdict)


if __name__ == "__main__":
    main(sys.argv[1:])
