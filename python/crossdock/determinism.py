"""Repeatable training, by the same rules as `crossdock run --deterministic`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import torch
import torch.distributed as dist
import torch.utils.deterministic

from crossdock import _native
from crossdock.errors import InvalidArgumentError


def enable_determinism(config: object = None) -> dict[str, str]:
    """Makes NCCL, cuBLAS, Transformer Engine and PyTorch repeat their results. Call it before any of them is used.

    `config`, a mapping or an object with Megatron's options, is checked too and never changed. If a rule is broken,
    InvalidArgumentError lists every violation and nothing is changed. Returns the variables that were filled in.
    """
    options = {}
    for name in _native.determinism_options():
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if value is not None:
            options[name] = bool(value)
    violations, defaults = _native.check_determinism(options)
    if violations:
        raise InvalidArgumentError(violations)

    if defaults and (torch.cuda.is_initialized() or (dist.is_available() and dist.is_initialized())):  # type: ignore[no-untyped-call]
        warnings.warn(
            f"CUDA or torch.distributed has already started, so setting {', '.join(defaults)} may have no effect; "
            "call enable_determinism() earlier, or start the job with `crossdock run --deterministic`",
            RuntimeWarning,
            stacklevel=2,
        )
    os.environ.update(defaults)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    # Deterministic mode would otherwise fill every torch.empty(), which costs time and changes no correct result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return defaults
