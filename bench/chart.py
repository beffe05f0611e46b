#!/usr/bin/env python3
"""Draws the README's chart from the tables of docs/performance.md. After changing those, run:

bench/chart.py > docs/images/speed.svg
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"

_COLUMNS = 3
_MARGIN, _HEAD, _PANEL_WIDTH, _PANEL_HEIGHT = 20, 76, 284, 192
_LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 122, 124, 22
_INK, _FAINT, _FASTER, _SLOWER = "#1f2328", "#59636e", "#2b6cb0", "#dd7a1c"


@dataclass(frozen=True)
class Panel:
    title: str
    subtitle: str
    #: The heading in the page, and a column of its first table. Of two columns with one name, the first counts.
    section: str
    column: str
    #: A bar's label, with that table's columns in braces.
    label: str
    layout: str | None = None
    #: The speed that fills the panel's width.
    scale: float = 2.1


_SHAPE = "{Tokens x hidden}"
PANELS = [
    Panel(
        "Over MPI with the same bits",
        "one node, expert layout; tokens x hidden",
        "One node",
        "Over MPI with the same bits",
        _SHAPE,
        "expert",
    ),
    Panel("Over MPI that sums per rank", "one node, expert layout", "One node", "Default", _SHAPE, "expert"),
    Panel("Over MPI, in the rank layout", "one node", "One node", "Default", _SHAPE, "rank"),
    Panel(
        "Over MPI with the same bits",
        "on TCP; nodes x ranks, link: tokens",
        "Between nodes",
        "Speed over MPI",
        "{Nodes}: {Tokens}",
    ),
    Panel(
        "The layer, over Transformers'",
        "one rank, experts included; tokens",
        "The layer",
        "Speed over it",
        "{Tokens a rank}",
    ),
    Panel(
        "From PyTorch, over Gloo",
        "one node; on a scale of its own",
        "From Python",
        "Native's speed over Gloo",
        _SHAPE,
        scale=90,
    ),
]


def bars(page: str, panel: Panel) -> list[tuple[str, str]]:
    """The label and the speed of each row that the panel covers, as the page writes them."""
    section = page.partition(f"\n## {panel.section}\n")[2].partition("\n## ")[0]
    table = re.search(r"(?m)(^\|.*\n)+", section)
    if not table:
        raise ValueError(f"{PAGE.name} has no table under '{panel.section}'")
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    rows = [dict(reversed(list(zip(header, line, strict=True)))) for line in lines]
    return [(panel.label.format_map(row), row[panel.column]) for row in rows if row.get("Layout") == panel.layout]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " " + style}>{escape(words, quote=False)}</text>'


def _draw_panel(page: str, panel: Panel, x: int, y: int) -> Iterator[str]:
    yield _text(x, y + 14, panel.title, 'font-size="13" font-weight="bold"')
    yield _text(x, y + 31, panel.subtitle, f'fill="{_FAINT}"')
    rows = bars(page, panel)
    left, top, unit = x + _LABEL_WIDTH, y + 42, _BAR_WIDTH / panel.scale
    for index, (label, speed) in enumerate(rows):
        row, width = top + index * _ROW_HEIGHT, float(speed) * unit
        label = label.replace(" x ", "\N{MULTIPLICATION SIGN}").replace("the backward pass", "backward")
        colour = _SLOWER if float(speed) < 1 else _FASTER
        yield _text(left - 6, row + 13, label, 'text-anchor="end" font-size="11"')
        yield f'<rect x="{left}" y="{row + 1}" width="{width:.1f}" height="16" fill="{colour}"/>'
        yield _text(left + max(width, unit) + 5, row + 13, speed)
    height = len(rows) * _ROW_HEIGHT + 2
    yield f'<path d="M{left + unit:.1f} {top - 3}v{height}" stroke="{_INK}" stroke-dasharray="3 2"/>'


def draw(page: str) -> str:
    width = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH
    height = _HEAD + len(PANELS) // _COLUMNS * _PANEL_HEIGHT - 16
    title = "Crossdock's speed over the alternatives, with default settings"
    legend = "CPU only, on two cores; nothing was measured on a GPU. The dashed line is equal speed."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}">',
        f"<title>{title}</title>",
        # Opaque, so that it reads the same on a dark page.
        f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="#d1d9e0"/>',
        _text(_MARGIN, 32, title, 'font-size="17" font-weight="bold"'),
        _text(_MARGIN, 54, legend, 'font-size="13"'),
    ]
    for y, colour, words in [(22, _FASTER, "as fast or faster"), (44, _SLOWER, "Crossdock is slower")]:
        parts.append(f'<rect x="{width - 170}" y="{y}" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(width - 152, y + 10, words))
    for index, panel in enumerate(PANELS):
        row, column = divmod(index, _COLUMNS)
        parts += _draw_panel(page, panel, _MARGIN + column * _PANEL_WIDTH, _HEAD + row * _PANEL_HEIGHT)
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    sys.stdout.buffer.write(draw(PAGE.read_text(encoding="utf-8")).encode())
