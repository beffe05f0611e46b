"""Finding what a test has started."""

import contextlib
import os
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "grpo"

#: A rank that resists: it ignores SIGTERM, and leaves an orphan in another session. It writes both ids to $1.
STUBBORN = """
trap '' TERM
cd "$1"
stay='echo $$ > $0.tmp; mv $0.tmp $0.pid; exec sleep 600'
(setsid sh -c "$stay" orphan-$RANK &)
exec sh -c "$stay" rank-$RANK
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def wait_for_stubborn(folder, ranks):
    wait_until(lambda: len(list(folder.glob("*.pid"))) == 2 * ranks)
    return [int(path.read_text()) for path in folder.glob("*.pid")]


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z":
                found.append(pid)
    return found


def in_session(leader):
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                pids.append(int(entry.name))
    return alive(pids)
