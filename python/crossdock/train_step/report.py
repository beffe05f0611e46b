"""The gate's result, in the forms of the `crossdock` program's: text, JSON and an exit code."""

from __future__ import annotations

import enum
import json
import math
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from crossdock import _native, errors

FORMAT_VERSION = 1


class ExitCode(enum.IntEnum):
    PASS = 0
    FAIL = 1
    INCONCLUSIVE = 2
    UNAVAILABLE = 4
    USAGE = 64


class Objection(NamedTuple):
    """A reason not to pass."""

    severity: ExitCode
    reason: str


_KINDS: dict[type[BaseException], str] = {
    errors.InvalidArgumentError: "invalid_argument",
    errors.MismatchError: "mismatch",
    errors.OutOfMemoryError: "out_of_memory",
    torch.OutOfMemoryError: "out_of_memory",
    errors.CapacityError: "overflow",
    errors.UnavailableError: "unavailable",
    errors.DeadlineError: "timeout",
    errors.RankGoneError: "rank_gone",
    errors.LinkDownError: "link_down",
    errors.InterruptError: "interrupted",
    errors.ProtocolError: "protocol",
}
_EXIT_CODES = {"invalid_argument": ExitCode.USAGE, "unavailable": ExitCode.UNAVAILABLE}
_MOST_LISTED = 8


@dataclass(frozen=True)
class Report:
    exit_code: ExitCode
    fields: dict[str, Any]
    #: The text's table.
    rows: list[list[str]] = field(default_factory=list)

    @staticmethod
    def of_run(objections: list[Objection], fields: dict[str, Any], rows: list[list[str]]) -> Report:
        code = min((each.severity for each in objections), default=ExitCode.PASS)
        return Report(code, fields | {"problems": [each.reason for each in objections]}, rows)

    @staticmethod
    def of_error(error: Exception, rank: int) -> Report:
        kind = _KINDS.get(type(error), "system")
        if isinstance(error, errors.Error):
            message, ranks = str(error), list(error.ranks)
        else:
            message, ranks = f"rank {rank} failed: {type(error).__name__}: {error}", [rank]
        return Report(
            _EXIT_CODES.get(kind, ExitCode.FAIL), {"error": {"kind": kind, "message": message, "ranks": ranks}}
        )

    @property
    def verdict(self) -> str:
        return self.exit_code.name if self.exit_code in (ExitCode.PASS, ExitCode.INCONCLUSIVE) else "FAIL"

    def to_text(self) -> str:
        """An error's message is left out, since it belongs on standard error."""
        if "error" in self.fields:
            return "FAIL\n" if self.exit_code == ExitCode.FAIL else ""
        problems = [f"- {problem}\n" for problem in self.fields["problems"]]
        if len(problems) > _MOST_LISTED:
            problems[_MOST_LISTED:] = [f"- and {len(problems) - _MOST_LISTED} more\n"]
        return f"\n{_native.format_table(self.rows)}\n{''.join(problems)}{self.verdict}\n"

    def to_json(self, job: _native.Job | None) -> str:
        head = {"format_version": FORMAT_VERSION, "command": "train_step", "version": _native.version}
        head |= {"verdict": self.verdict, "exit_code": int(self.exit_code)}
        settings = {name: {"value": value, "origin": origin} for name, value, origin in (job.settings if job else [])}
        tail = {"settings": settings, "notes": job.notes if job else []}
        return json.dumps(_finite(head | self.fields | tail), indent=2) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def log_line(values: dict[str, Any]) -> str:
    """Floats keep all their bits. NaN and infinity become text, which `crossdock compare` reads as numbers."""
    spelled = {key: str(value) if _finite(value) is None else value for key, value in values.items()}
    return json.dumps({"format_version": FORMAT_VERSION} | spelled) + "\n"


def say(message: str) -> None:
    sys.stderr.write(f"crossdock: {message.rstrip()}\n")
    sys.stderr.flush()
