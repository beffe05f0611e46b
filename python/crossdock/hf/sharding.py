"""Makes a Transformers model expert-parallel."""

from __future__ import annotations

import hashlib
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from crossdock._autograd import SUMMABLE
from crossdock.engine import Placement, ReductionLike
from crossdock.exchange import Exchange, ExchangeOptions
from crossdock.group import Group
from crossdock.hf._blocks import expert_weights, find_blocks, router_weight, shard_block
from crossdock.hf._families import family_of
from crossdock.hf._together import ranks_of, together
from crossdock.hf.experts import ShardedExperts
from crossdock.hf.generation import generate
from crossdock.hf.saving import save_pretrained

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Model = TypeVar("_Model", bound=PreTrainedModel)


class ShardOptions(ExchangeOptions, total=False):
    """As for `crossdock.Exchange`."""

    placement: Placement | None
    reduction: ReductionLike


def shard_experts(
    model: _Model, group: dist.ProcessGroup | Group | None = None, **options: Unpack[ShardOptions]
) -> _Model:
    """Keeps only this rank's experts in `model`, and returns it. Collective; after an error the model is unchanged.

    All ranks give the same Qwen3-MoE, Mixtral, OLMoE or Granite-MoE model, with the same weights. From then on its
    forward and backward passes, `generate` and `save_pretrained` are collective. The experts are new parameters, so
    build the optimizer afterwards.
    """
    shard(model, group, None, options)
    return model


def shard(model: Any, group: Any, device: torch.device | None, options: ShardOptions) -> None:
    """`device` is where a model that has no memory yet will lie."""
    ranks = ranks_of(group, options.get("timeout"))
    remedy = "give all ranks the same model: load one checkpoint, or set the same seed before building it"
    with together(ranks, "shard_experts", remedy) as facts:
        blocks = _checked_blocks(model)
        facts["the model"] = _describe(model.config, blocks)
        facts["the weights"] = digest_routers(model)

    router = router_weight(blocks[0])
    device = device or router.device
    # An exchange that starts on the host follows a later `model.cuda()`.
    exchange = Exchange(group, len(router), device=device if device.type == "cuda" else None, **options)
    for block in blocks:
        shard_block(block, family_of(model.config), exchange, model.config.num_experts_per_tok)
    # Bound methods follow a deep copy to the new model.
    vars(model)["save_pretrained"] = MethodType(save_pretrained, model)
    if model.can_generate():
        vars(model)["generate"] = MethodType(generate, model)


def _checked_blocks(model: object) -> list[Any]:
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model has type {type(model).__name__}; give a Transformers model, before any wrapper")
    family_of(model.config)
    if any(isinstance(module, ShardedExperts) for module in model.modules()):
        raise ValueError("the model is sharded already; to change its ranks, save it and use from_pretrained")
    blocks = find_blocks(model)
    if not blocks:
        raise ValueError("all layers of the model are dense; give one with experts")
    weights = [weight for block in blocks for weight in expert_weights(block)]
    if wrong := {weight.dtype for weight in weights}.difference(SUMMABLE):
        raise ValueError(f"the experts are {wrong.pop()}; give bfloat16, float16 or float32")
    if len(devices := {str(weight.device) for weight in weights}) > 1:
        raise ValueError(f"the experts are on {' and '.join(sorted(devices))}; give each rank's model one device")
    return blocks


def _describe(config: Any, blocks: list[Any]) -> str:
    weights = expert_weights(blocks[0])
    return (
        f"{config.model_type} with {len(blocks)} MoE layers of {len(router_weight(blocks[0]))} experts, "
        f"top-{config.num_experts_per_tok}, {sum(map(torch.numel, weights))} {weights[0].dtype} weights a layer"
    )


def digest_routers(model: PreTrainedModel) -> str:
    """The routers stand for all weights: they are small, and differ between any two seeds."""
    digest = hashlib.blake2b(digest_size=8)
    for router in map(router_weight, find_blocks(model)):
        if not router.is_meta:
            digest.update(router.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return f"routers with digest {digest.hexdigest()}"
