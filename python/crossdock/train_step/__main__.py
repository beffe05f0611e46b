"""Parses, runs, prints."""

from __future__ import annotations

import os
import sys

from crossdock.train_step.flags import parse_flags


def main() -> int:
    flags = parse_flags(sys.argv[1:])
    # Frameworks print as they please, also from C++. Only the report may reach standard output.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        # Importing torch takes seconds, which --help should not.
        from crossdock.train_step.gate import run_gate

        return run_gate(flags, output)


if __name__ == "__main__":
    sys.exit(main())
