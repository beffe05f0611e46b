"""The progress display and the plot."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

History = Sequence[Mapping[str, float]]

#: Rewards are reported as means over this many steps.
WINDOW = 10
ERROR_LIMIT = 1.05
_BAR = 20


def recent_reward(history: History) -> float:
    return fmean(figures["reward"] for figures in history[-WINDOW:])


class Progress:
    """On a terminal the last line follows every step. Every tenth stays."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._start = time.monotonic()
        self._live = sys.stdout.isatty()
        print(f"{'step':>9}  {'reward':<{_BAR + 8}} {'KL':>5}  prob. error  {'time':>5}  {'left':>5}", flush=True)

    def show(self, history: History) -> None:
        step, last, reward = len(history), history[-1], recent_reward(history)
        spent = time.monotonic() - self._start
        line = (
            f"{f'{step}/{self._steps}':>9}  {reward:.3f} |{'#' * round(reward * _BAR):<{_BAR}}| {last['kl']:5.2f}  "
            f"{last['token_mult_prob_error']:11.6f}  {_clock(spent)}  {_clock(spent / step * (self._steps - step))}"
        )
        stays = step % WINDOW == 0 or step in (1, self._steps)
        if self._live:
            print(line[: shutil.get_terminal_size().columns - 1], end="\n" if stays else "\r", flush=True)
        elif stays:
            print(line, flush=True)


def _clock(seconds: float) -> str:
    return "{:2}:{:02}".format(*divmod(round(seconds), 60))


def plot(history: History, title: str, best_constant: float, path: Path) -> None:
    steps = range(1, len(history) + 1)
    figure = Figure(figsize=(7, 5), dpi=120, layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    upper.plot(steps, [figures["reward"] for figures in history], color="C0", alpha=0.3, label="each step")
    upper.plot(steps, [recent_reward(history[:step]) for step in steps], color="C0", label=f"last {WINDOW} steps")
    upper.axhline(best_constant, color="grey", linestyle="--", label="best constant reply")
    upper.set(title=title, ylabel="mean reward", ylim=(0, 1))
    upper.legend(loc="upper left")
    lower.semilogy(steps, [max(figures["token_mult_prob_error"] - 1, 1e-8) for figures in history], color="C1")
    lower.axhline(ERROR_LIMIT - 1, color="C3", linestyle="--", label=f"limit of {ERROR_LIMIT}")
    lower.set(xlabel="step", ylabel="probability\nerror - 1")
    lower.legend(loc="center right")
    for axes in (upper, lower):
        axes.grid(alpha=0.3)
    figure.savefig(path)
