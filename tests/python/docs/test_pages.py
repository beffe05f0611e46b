"""Checks the manual's links, and what it repeats of other sources."""

import re
import subprocess
import sys

import pytest

from .pages import PAGES, ROOT, prose

OTHERS = ["CHANGELOG.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tests/**/README.md")))]


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES + OTHERS)
def test_links_lead_somewhere(page):
    assert broken_links(ROOT / page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `A.b` c\n[1](#ab-c) [2](page.md#d) [3](gone.md)\n```sh\n# d\n```\n")
    assert broken_links(page) == ["page.md#d", "gone.md"]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in readme] == []


def test_the_chart_has_the_figures_of_the_performance_page():
    drawn = subprocess.run([sys.executable, ROOT / "bench/chart.py"], capture_output=True, check=True).stdout
    assert drawn == (ROOT / "docs/images/speed.svg").read_bytes(), "run bench/chart.py > docs/images/speed.svg"
