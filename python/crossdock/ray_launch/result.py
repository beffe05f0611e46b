"""What became of a job's ranks, and the one verdict that follows."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

PASS, FAIL, INCONCLUSIVE, UNAVAILABLE, USAGE = 0, 1, 2, 4, 64

#: How the program's ranks end when the explanation is another rank's to give.
_BYSTANDER = re.compile(r"rank \d+( prints the cause|: FAIL|: INCONCLUSIVE)$")


class LaunchError(Exception):
    def __init__(self, exit_code: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass
class Rank:
    rank: int
    #: The worker, as messages name it.
    node: str
    #: The end of its standard error and, unless it is rank 0, of its standard output.
    log: bytes = b""
    #: When it ended, on the launcher's monotonic clock.
    ended: float | None = None
    #: Its exit code, or minus the signal that killed it. None if it still runs, or was lost with its worker.
    status: int | None = None
    #: Whether the launcher ended it.
    stopped: bool = False

    @property
    def lines(self) -> list[str]:
        return [line for line in self.log.decode(errors="replace").splitlines() if line.strip()]

    @property
    def failed(self) -> bool:
        return self.ended is not None and not self.stopped and self.status not in (PASS, INCONCLUSIVE)

    @property
    def ending(self) -> str:
        if self.status is None:
            return "went silent, with the worker or its Ray process"
        if self.stopped:
            return "had to be stopped"
        if self.status < 0:
            return f"died of signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with code {self.status}"


@dataclass(frozen=True)
class Verdict:
    exit_code: int
    message: str
    ranks: Sequence[Rank] = field(default_factory=list)
    #: The rank whose output most likely explains a failure.
    first_failure: Rank | None = None

    @property
    def word(self) -> str:
        return {PASS: "PASS", INCONCLUSIVE: "INCONCLUSIVE"}.get(self.exit_code, "FAIL")


def name_ranks(ranks: Sequence[Rank]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(rank.rank for rank in ranks):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def judge(ranks: Sequence[Rank], nodes: int, cut_short: LaunchError | None = None) -> Verdict:
    """`cut_short` is the time limit or the signal that ended the job, if one did."""
    first = min((rank for rank in ranks if rank.failed), key=_blame_order, default=None)
    stopped = [rank for rank in ranks if rank.stopped]
    if cut_short is not None and (first is None or cut_short.exit_code != FAIL):
        unfinished = f"; {name_ranks(stopped)} had not finished" if stopped else ""
        return Verdict(cut_short.exit_code, f"{cut_short}{unfinished}", ranks, first)
    if first is not None:
        code = first.status if first.status in (UNAVAILABLE, USAGE) else FAIL
        if len(ranks) > 1 and all(rank.failed and rank.ending == first.ending for rank in ranks):
            return Verdict(code, f"all {len(ranks)} ranks {first.ending}", ranks, first)
        return Verdict(code, f"rank {first.rank} on {first.node} {first.ending}", ranks, first)
    if stopped:
        return Verdict(FAIL, f"{name_ranks(stopped)} did not finish with the others", ranks)
    if unproven := [rank for rank in ranks if rank.status == INCONCLUSIVE]:
        return Verdict(INCONCLUSIVE, f"{name_ranks(unproven)} exited with code {INCONCLUSIVE}", ranks)
    return Verdict(PASS, f"{count(len(ranks), 'rank')} on {count(nodes, 'node')}", ranks)


def _blame_order(rank: Rank) -> tuple[bool, float]:
    return any(_BYSTANDER.search(line) for line in rank.lines[-1:]), rank.ended or 0


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
