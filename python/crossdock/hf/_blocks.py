"""A model's MoE blocks, as each version of Transformers lays them out.

Transformers 5 stacks the experts in a module that is called with the router's choice, so only that module is replaced.
In Transformers 4 the block itself loops over the experts, so its forward pass is replaced too.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from crossdock.exchange import Exchange
from crossdock.hf._families import Family
from crossdock.hf.experts import ShardedExperts

_VERSION_4 = transformers.__version__.startswith("4.")


def find_blocks(model: Any) -> list[Any]:
    """Dense layers, which Qwen3-MoE may have, are left out."""
    children = (child for layer in model.base_model.layers for child in layer.children())
    return [child for child in children if hasattr(child, "experts") or hasattr(child, "input_linear")]


def router_weight(block: Any) -> Tensor:
    router: nn.Module = block.gate if hasattr(block, "gate") else block.router
    return next(router.parameters())


def expert_weights(block: Any) -> list[nn.Parameter]:
    """Raises unless the experts are plain matrices in a known layout."""
    router = router_weight(block)
    weights = {name: weight for name, weight in block.named_parameters() if weight is not router}
    if _VERSION_4:
        depth = 1 if hasattr(block, "input_linear") else 3
        known = all(name.endswith(".weight") and name.count(".") == depth for name in weights)
    else:
        known = set(weights) == {"experts.gate_up_proj", "experts.down_proj"}
    if not known or any(type(weight) is not nn.Parameter for weight in weights.values()):
        raise ValueError(
            f"the experts of {type(block).__name__} have an unknown layout in Transformers {transformers.__version__}; "
            "shard before adding adapters or other parallelism, or use a tested version (docs/transformers.md)"
        )
    return list(weights.values())


def shard_block(block: Any, family: Family, exchange: Exchange, top_k: int) -> None:
    ids = list(exchange.local_experts)
    if not _VERSION_4:
        old = block.experts
        gate_up, down, act_fn = _take(old.gate_up_proj, ids), _take(old.down_proj, ids), old.act_fn
    elif family.matrices:
        gate_up, down = (_stack(block.experts, names, ids) for names in family.matrices.values())
        act_fn = block.experts[0].act_fn
    else:
        gate_up, down = _take(block.input_linear.weight, ids), _take(block.output_linear.weight, ids)
        act_fn = block.activation
        del block.input_linear, block.output_linear
    block.experts = ShardedExperts(exchange, gate_up, down, act_fn, top_k).train(block.training)
    if _VERSION_4:
        block.forward = MethodType(_route_and_run, block)


def _take(stack: Tensor, ids: list[int]) -> nn.Parameter:
    return nn.Parameter(stack.detach()[ids], stack.requires_grad)


def _stack(experts: Any, names: Sequence[str], ids: list[int]) -> nn.Parameter:
    first = getattr(experts[0], names[0]).weight
    stack = first.new_empty(len(ids), len(names) * first.shape[0], first.shape[1])
    for weight, expert in zip(stack, ids, strict=True):
        weight.copy_(torch.cat([getattr(experts[expert], name).weight.detach() for name in names]))
    return nn.Parameter(stack, first.requires_grad)


def _route_and_run(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """A block's forward pass in Transformers 4. Returns the output and the router's logits."""
    if block.training and (jitter := getattr(block, "jitter_noise", 0)):
        hidden_states = hidden_states * torch.empty_like(hidden_states).uniform_(1 - jitter, 1 + jitter)
    tokens = hidden_states.flatten(0, -2)
    logits = block.gate(tokens) if hasattr(block, "gate") else block.router.layer(tokens).float()
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(block.experts.top_k)
    if getattr(block, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    return block.experts(tokens, ids, weights.to(tokens.dtype)).view_as(hidden_states), logits
