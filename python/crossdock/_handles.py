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
_BATCH = 16
_spares: list[tuple[Tensor, dict[str, Any]]] = []


def blank(length: int | torch.SymInt = 1) -> Tensor:
    """A handle that holds nothing, as fake implementations return."""
    return torch.empty(length, dtype=torch.uint8, device=_HOST)


def hold(payload: object, length: int = 1) -> Tensor:
    handle = blank(length)
    handle.untyped_storage().__dict__["crossdock"] = payload
    return handle


def hold_eagerly(payload: object) -> Tensor:
    """`hold` for the hot path. Moving rows empties the caches, so handles are far cheaper when made in batches."""
    while True:
        try:
            handle, box = _spares.pop()
        except IndexError:
            # They serve later calls too, so this call's modes must neither see nor shape them.
            with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
                _spares.extend([(handle := blank(), handle.untyped_storage().__dict__) for _ in range(_BATCH)])
        else:
            box["crossdock"] = payload
            return handle


def held(handle: Tensor) -> Any:
    try:
        return handle.untyped_storage().__dict__["crossdock"]
    except KeyError:
        raise InvalidArgumentError(
            "route is a copy, which has lost its tables; give the route that dispatch returned, and do not let "
            "saved-tensor hooks copy a compiled graph's one-byte host tensors"
        ) from None
