"""A verdict as text and as JSON."""

from __future__ import annotations

import json
from collections import defaultdict
from importlib import metadata

import crossdock
from crossdock.ray_launch.options import Options
from crossdock.ray_launch.result import Rank, Verdict, name_ranks

_SHOWN_LINES = 60


def as_text(verdict: Verdict) -> str:
    """The first failure's output (or else rank 0's), the last line of each other rank, and the verdict."""
    lines = []
    shown = verdict.first_failure or next(iter(verdict.ranks), None)
    if shown is not None and (shown.lines or shown.failed):
        heading = "first failure: " if shown.failed else ""
        lines.append(f"--- {heading}rank {shown.rank} on {shown.node} {shown.ending}")
        if len(shown.lines) > _SHOWN_LINES:
            lines.append(f"(its last {_SHOWN_LINES} lines; --log-dir keeps all)")
        lines += shown.lines[-_SHOWN_LINES:]

    alike: dict[tuple[str, str], list[Rank]] = defaultdict(list)
    for rank in verdict.ranks:
        if rank is not shown and (rank.lines or verdict.exit_code):
            last = "".join(rank.lines[-1:]).replace(f"rank {rank.rank} ", "rank N ", 1)
            alike[rank.ending, last.replace(f"rank {rank.rank}:", "rank N:", 1)].append(rank)
    for (ending, last), ranks in alike.items():
        text = last if len(ranks) > 1 else "".join(ranks[0].lines[-1:])
        lines.append(f"--- {name_ranks(ranks)} {ending}{': ' if text else ''}{text}")
    lines.append(f"ray_launch: {verdict.word}: {verdict.message}")
    return "\n".join(lines)


def as_json(verdict: Verdict, options: Options | None, output: str) -> str:
    """`output` is rank 0's standard output."""
    first = verdict.first_failure
    return json.dumps(
        {
            "format_version": 1,
            "command": "ray_launch",
            "version": _version(),
            "verdict": verdict.word,
            "exit_code": verdict.exit_code,
            "message": verdict.message,
            "settings": {} if options is None else options.settings,
            "first_failure": None if first is None else first.rank,
            "ranks": [
                {
                    "rank": rank.rank,
                    "node": rank.node,
                    "status": rank.status,
                    "stopped": rank.stopped,
                    "log": rank.lines[-_SHOWN_LINES:],
                }
                for rank in verdict.ranks
            ],
            "output": output,
            "report": _object_in(output),
        },
        indent=2,
    )


def _version() -> str:
    try:
        return metadata.version("crossdock")
    except metadata.PackageNotFoundError:
        return crossdock.__version__  # This imports torch, which takes seconds.


def _object_in(text: str) -> object:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
