"""DeepEP ships its test suite's helpers in five modules of `deep_ep.utils`. They are no part of its API.

Nothing in this package imports those modules, so DeepEP's own files can take their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def absent_from(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. An AttributeError's text would not survive `from module import name`."""

    def explain(name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise ImportError(
            f"{module}.{name} is a helper of DeepEP's test suite, which Crossdock does not ship. To use DeepEP's, run "
            "deep_ep.utils.__path__.insert(0, '<checkout>/deep_ep/utils') before importing it"
        )

    return explain
