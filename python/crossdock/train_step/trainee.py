"""What a backend gives the gate to train."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from crossdock.engine import Engine


@dataclass(frozen=True)
class Trainee:
    model: nn.Module
    #: From tokens [sequences, length] to logits [sequences, length, vocabulary].
    predict: Callable[[Tensor], Tensor]
    #: The ranks among which tokens are dispatched.
    dispatch_group: dist.ProcessGroup
    #: The ranks that have the same experts as this one.
    copy_group: dist.ProcessGroup
    #: After a step, the engine that moved its rows. None with the alltoall dispatcher.
    engine: Callable[[], Engine] | None

    def parameters(self, *, experts: bool) -> dict[str, nn.Parameter]:
        """Either the experts', or the replicated ones."""
        return {name: value for name, value in self.model.named_parameters() if (".experts." in name) == experts}
