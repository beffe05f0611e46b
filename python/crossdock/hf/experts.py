"""The module that takes the place of a layer's experts. T is this rank's token count and K the top-k."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from crossdock.exchange import Exchange
from crossdock.nn._grouped import grouped_linear
from crossdock.nn.experts import Sharded


class ShardedExperts(Sharded):
    """This rank's share of one layer's experts, with the call and the parameters of the experts of Transformers 5.

    `gate_up_proj` is [local experts, 2 x intermediate, hidden], with the gate's rows first, and `down_proj` is
    [local experts, hidden, intermediate].
    """

    def __init__(
        self,
        exchange: Exchange,
        gate_up_proj: nn.Parameter,
        down_proj: nn.Parameter,
        act_fn: Callable[[Tensor], Tensor],
        top_k: int,
    ) -> None:
        super().__init__(exchange)
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj
        self.act_fn = act_fn
        self.top_k = top_k
        #: Whether the model is inside `join`. Only its first layer keeps track.
        self.joined = False

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Collective. Takes [T, hidden], [T, K] and [T, K], and returns each token's weighted sum."""
        return self._exchange_and_compute(hidden_states, top_k_index, top_k_weights, self.compute_dtype)

    def serve(self, dtype: torch.dtype) -> None:
        """A forward pass with no tokens of this rank's own, for ranks whose `compute_dtype` is `dtype`."""
        slots = self.down_proj.new_empty(0, self.top_k)
        self._exchange_and_compute(self.down_proj.new_empty(0, self.down_proj.shape[1]), slots.long(), slots, dtype)

    @property
    def compute_dtype(self) -> torch.dtype:
        kind = self.down_proj.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.down_proj.dtype

    def _exchange_and_compute(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        exchange = self.exchange
        if self.ids != exchange.local_experts:
            exchange.refuse("the exchange's placement has changed; load the model anew, with that placement")
        got = exchange.dispatch(hidden_states.to(dtype), top_k_index, weights=top_k_weights.float())
        gate, up = grouped_linear(exchange, got.route, got.rows, self.gate_up_proj.to(dtype), last=False).chunk(2, 1)
        # Autocast computes some activations in FP32.
        inner = (self.act_fn(gate) * up).to(dtype)
        outputs = grouped_linear(exchange, got.route, inner, self.down_proj.to(dtype), last=True)
        return exchange.combine(outputs, got.route, use_dispatched_weights=True).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        _, hidden, intermediate = self.down_proj.shape
        return f"{len(self.ids)} of {self.exchange.num_experts}, hidden_size={hidden}, intermediate_size={intermediate}"


def sharded_layers(model: nn.Module) -> list[ShardedExperts]:
    """In the order in which they run."""
    layers = [module for module in model.modules() if isinstance(module, ShardedExperts)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} is not sharded; give it to shard_experts first")
    return layers


def exchange_of(model: nn.Module) -> Exchange:
    """The exchange that all layers of a sharded model share."""
    return sharded_layers(model)[0].exchange
