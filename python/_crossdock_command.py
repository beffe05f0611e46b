"""Starts the `crossdock` program that lies in the package. It is a module of its own so that it imports nothing."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and a new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "crossdock", "bin", "crossdock")
    os.execv(program, [program, *sys.argv[1:]])
