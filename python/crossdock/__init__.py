"""Expert parallelism for PyTorch: sends Mixture-of-Experts tokens to their experts and sums the results back.

    ex = crossdock.Exchange(group, num_experts=128)
    got = ex.dispatch(x, expert_ids)
    y = ex.combine(experts(got.rows, got.counts), got.route, weights)

Names are loaded on first use, so importing the package alone does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from crossdock.errors import (
    BrokenExchangeError,
    CapacityError,
    DeadlineError,
    Error,
    InterruptError,
    InvalidArgumentError,
    LinkDownError,
    MismatchError,
    OutOfMemoryError,
    PlatformError,
    ProtocolError,
    RankGoneError,
    UnavailableError,
)

if TYPE_CHECKING:
    from crossdock import engine, kernels, nn
    from crossdock.balancing import Balanced, balance, gather_loads, load_placement, save_placement
    from crossdock.determinism import enable_determinism
    from crossdock.engine import Group, Placement, Reduction, Statistics, Transport
    from crossdock.exchange import Exchange, Pending
    from crossdock.route import Dispatched, Route

    __version__: str

__all__ = [
    "Balanced",
    "BrokenExchangeError",
    "CapacityError",
    "DeadlineError",
    "Dispatched",
    "Error",
    "Exchange",
    "Group",
    "InterruptError",
    "InvalidArgumentError",
    "LinkDownError",
    "MismatchError",
    "OutOfMemoryError",
    "Pending",
    "Placement",
    "PlatformError",
    "ProtocolError",
    "RankGoneError",
    "Reduction",
    "Route",
    "Statistics",
    "Transport",
    "UnavailableError",
    "balance",
    "enable_determinism",
    "engine",
    "gather_loads",
    "kernels",
    "load_placement",
    "nn",
    "save_placement",
]

_MODULE_OF = {
    "Balanced": "balancing",
    "Dispatched": "route",
    "Exchange": "exchange",
    "Group": "engine",
    "Pending": "exchange",
    "Placement": "engine",
    "Reduction": "engine",
    "Route": "route",
    "Statistics": "engine",
    "Transport": "engine",
    "balance": "balancing",
    "enable_determinism": "determinism",
    "gather_loads": "balancing",
    "load_placement": "balancing",
    "save_placement": "balancing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            value = importlib.import_module("crossdock._native").version
        elif name in _MODULE_OF:
            value = getattr(importlib.import_module(f"crossdock.{_MODULE_OF[name]}"), name)
        elif name in __all__:
            value = importlib.import_module(f"crossdock.{name}")
        else:
            raise AttributeError(f"module 'crossdock' has no attribute {name!r}")
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
