"""The program is a user of the library, like any other but for the hooks."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
# Each part of tools/, and the folders that it may include.
ALLOWED = {
    "common": {"common"},
    "measure": {"common", "measure"},
    "inspect": {"common", "inspect"},
    "recipes": {"common", "inspect", "recipes"},
    "cli": {"common", "measure", "inspect", "recipes"},
}


def test_the_tools_see_only_the_public_api_and_the_hooks():
    sources = list((ROOT / "tools").rglob("*.[ch]pp"))
    assert sources
    for source in sources:
        text = source.read_text()
        allowed = ALLOWED[source.relative_to(ROOT).parts[1]] | {"crossdock", "hooks"}
        assert set(re.findall(r'#include "(\w+)/', text)) <= allowed, source
        assert not re.findall(r"\b(?:base|cpu|net)::\w+", text), source
