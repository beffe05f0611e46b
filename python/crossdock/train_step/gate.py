"""However a run ends, it ends within its time limit, with one report and with its process group destroyed."""

from __future__ import annotations

import argparse
import contextlib
import os
import threading
import traceback
from typing import TextIO

from crossdock import _native
from crossdock.errors import DeadlineError, Error
from crossdock.train_step import ranks, session
from crossdock.train_step.report import ExitCode, Report, say


def run_gate(flags: argparse.Namespace, output: TextIO) -> int:
    """Rank 0 writes the report to `output`. Returns the exit code."""
    outlet = _Outlet(output, flags.json)
    with contextlib.ExitStack() as cleanup:
        try:
            _run(flags, outlet, cleanup)
        except Exception as error:
            if not isinstance(error, Error) and outlet.exit_code is None:
                traceback.print_exc()
            outlet.publish(Report.of_error(error, outlet.rank))
    assert outlet.exit_code is not None
    return int(outlet.exit_code)


class _Outlet:
    """Publishes the first report that it gets, from any thread."""

    def __init__(self, output: TextIO, as_json: bool) -> None:
        self._output, self._as_json, self._lock = output, as_json, threading.Lock()
        self.job: _native.Job | None = None
        self.exit_code: ExitCode | None = None

    @property
    def rank(self) -> int:
        written = os.environ.get("RANK", "")
        return self.job.rank if self.job else int(written) if written.isdecimal() else 0

    def publish(self, report: Report, *, shared: bool = False) -> ExitCode:
        """If all ranks have the same report, rank 0 speaks for them."""
        with self._lock:
            if self.exit_code is None:
                self.exit_code = report.exit_code
                if "error" in report.fields and (self.rank == 0 or not shared):
                    say(report.fields["error"]["message"])
                if self.rank == 0:
                    self._output.write(report.to_json(self.job) if self._as_json else report.to_text())
                    self._output.flush()
            return self.exit_code


def _run(flags: argparse.Namespace, outlet: _Outlet, cleanup: contextlib.ExitStack) -> None:
    outlet.job = job = _native.Job(flags.timeout, flags.time_limit)
    watchdog = threading.Timer(job.time_limit, _expire, (outlet, job))
    watchdog.start()
    cleanup.callback(watchdog.cancel)

    # A rank that refuses still joins, or the others would wait for it without knowing why.
    mine, refusal = None, None
    try:
        mine = session.prepare(flags, job, cleanup)
    except Error as error:
        refusal = error
    except Exception as error:
        traceback.print_exc()
        refusal = Error(f"{type(error).__name__}: {error}")
    try:
        cleanup.enter_context(ranks.joined(job, mine.plan.device if mine else "cpu"))
    except Exception as error:
        raise refusal or error from None

    try:
        ranks.fail_together(refusal)
        assert mine is not None
        places = session.agree(mine)
    except Error as error:
        if error.breaks_exchange:
            raise
        report = Report.of_error(error, job.rank)
    else:
        # From here on, an error may be known to one expert-parallel group only, whose ranks must speak for themselves.
        report = session.run(mine, *places)
    outlet.publish(report, shared=True)
    # torchrun ends all ranks as soon as one fails, so none may leave before rank 0 has spoken.
    ranks.meet()


def _expire(outlet: _Outlet, job: _native.Job) -> None:
    """The main thread may be stuck where no exception reaches it."""
    message = f"rank {job.rank} has not finished after {job.time_limit:g} s; find the stuck rank, or raise --time-limit"
    os._exit(outlet.publish(Report.of_error(DeadlineError(message), job.rank)))
