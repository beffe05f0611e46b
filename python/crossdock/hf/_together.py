"""Work that each rank does alone, such as reading a file, but that must fail on all ranks or on none."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crossdock import _native
from crossdock.errors import InvalidArgumentError, MismatchError
from crossdock.group import Group, resolve

#: One rank may download or write for this long while the others wait.
_FILE_SECONDS = 3600
_LONGEST_MESSAGE = 2000


def ranks_of(group: Any, timeout: float | None) -> Group:
    """They wait for each other as long as in the set-up of an exchange."""
    return resolve(group, _native.set_up_seconds(timeout))


def patient_ranks_of(group: Any) -> Group:
    return resolve(group, max(_FILE_SECONDS, _native.set_up_seconds(None)))


@contextmanager
def together(ranks: Group, call: str, remedy: str = "") -> Iterator[dict[str, str]]:
    """Collective on leaving. The block may note facts in the dictionary, on which the ranks must then agree."""
    facts: dict[str, str] = {}
    failure, problem = None, None
    try:
        yield facts
    except Exception as error:
        failure = error
        problem = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    problems, noted = zip(*_share(ranks, [problem and problem[:_LONGEST_MESSAGE], facts]), strict=True)

    if failed := [rank for rank, problem in enumerate(problems) if problem is not None]:
        others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise InvalidArgumentError(f"rank {failed[0]}{others}, {call}: {problems[failed[0]]}", failed) from failure
    for name in sorted(set().union(*noted)):
        values = [theirs.get(name) for theirs in noted]
        if odd := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise MismatchError(
                f"{call}: the ranks disagree about {name}: rank 0 has {values[0]}, but rank {odd[0]} has "
                f"{values[odd[0]]}; {remedy}",
                odd,
            )


def _share(ranks: Group, value: object) -> list[Any]:
    mine = json.dumps(value).encode()
    longest = max(int.from_bytes(size, "little") for size in ranks.all_gather(len(mine).to_bytes(8, "little")))
    return [json.loads(theirs) for theirs in ranks.all_gather(mine.ljust(longest))]
