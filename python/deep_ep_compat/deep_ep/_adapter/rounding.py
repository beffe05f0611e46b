"""Rounding of whole numbers, and of tensors of them."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor

_Whole = TypeVar("_Whole", int, Tensor)


def ceil_div(x: _Whole, y: int) -> _Whole:
    return (x + (y - 1)) // y


def align(x: _Whole, y: int) -> _Whole:
    """`x` rounded up to a multiple of `y`."""
    return x if y == 1 else ceil_div(x, y) * y
