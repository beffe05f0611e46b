"""Tensors that stand for Python objects, since only tensors may cross a compiled graph.

The object hangs on the tensor's storage. So it survives `detach()` and being saved for backward, and is freed with the
last tensor that shares the storage; there is no registry to leak. Handles lie on the host, and their bytes are unused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from crossdock.errors import InvalidArgumentError

_HOST = torch.device("cpu")


def blank(length: int | torch.SymInt = 1) -> Tensor:
    """A handle that holds nothing, as fake implementations return."""
    return torch.empty(length, dtype=torch.uint8, device=_HOST)


def hold(payload: object, length: int = 1) -> Tensor:
    handle = blank(length)
    handle.untyped_storage().__dict__["crossdock"] = payload
    return handle


def held(handle: Tensor) -> Any:
    try:
        return handle.untyped_storage().__dict__["crossdock"]
    except KeyError:
        raise InvalidArgumentError(
            "route is a copy, which has lost its tables; give the route that dispatch returned, and do not let "
            "saved-tensor hooks copy a compiled graph's one-byte host tensors"
        ) from None
