"""Small random models. The reference in every test is the same model, unsharded, as Transformers runs it."""

import copy
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

transformers = pytest.importorskip("transformers")

import crossdock.hf  # noqa: E402

VOCABULARY, EXPERTS = 48, 5

# Naming the classes here imports their modules before the ranks are forked.
FAMILIES = {
    "qwen3_moe": (
        transformers.Qwen3MoeForCausalLM,
        {"num_experts": EXPERTS, "moe_intermediate_size": 12, "head_dim": 8, "norm_topk_prob": True}
        | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
    ),
    "mixtral": (transformers.MixtralForCausalLM, {"num_local_experts": EXPERTS, "router_jitter_noise": 0.0}),
    "olmoe": (transformers.OlmoeForCausalLM, {"num_experts": EXPERTS, "hidden_act": "gelu"}),
    "granitemoe": (
        transformers.GraniteMoeForCausalLM,
        {"num_local_experts": EXPERTS, "tie_word_embeddings": True, "residual_multiplier": 0.7},
    ),
}
# Weights this large make the experts matter to the logits.
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 20, "initializer_range": 0.3}
COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def build(family="qwen3_moe", seed=0, **changes):
    model_class, settings = FAMILIES[family]
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**COMMON | settings | changes)).eval()


def pair(world, family="qwen3_moe", group=None, **changes):
    """The unsharded model and a sharded copy."""
    whole = build(family, **changes).to(world.device)
    return whole, crossdock.hf.shard_experts(copy.deepcopy(whole), group or world.group)


def batch(rank, device="cpu"):
    """Ranks differ in shape, and the first row is padded on the left."""
    ids = torch.randint(2, VOCABULARY, (1 + rank % 3, 7 - rank), generator=torch.Generator().manual_seed(rank))
    ids[0, :2] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5, check_device=False)


@torch.no_grad()
def same_logits(world, model, whole):
    inputs = batch(world.rank, world.device)
    close(model(**inputs).logits, whole(**inputs).logits)


def stacked(model, value=lambda parameter: parameter):
    """`value` of each parameter of an unsharded model, named and stacked as in a sharded one."""
    values = {name: value(parameter) for name, parameter in model.named_parameters()}
    for name in list(values):
        block, _, matrix = name.removesuffix(".weight").rpartition(".")
        if matrix in ("input_linear", "output_linear"):
            values[f"{block}.experts.{'gate_up_proj' if matrix == 'input_linear' else 'down_proj'}"] = values.pop(name)
        elif block.endswith(".experts.0") and matrix in ("gate_proj", "w1"):
            stem = block.removesuffix(".0")
            gate, up, down = (
                torch.stack([values.pop(f"{stem}.{e}.{part}.weight") for e in range(len(model.get_submodule(stem)))])
                for part in (("w1", "w3", "w2") if matrix == "w1" else ("gate_proj", "up_proj", "down_proj"))
            )
            values |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return values


def share_of(model, values):
    """What this rank should hold of `stacked` values."""
    ids = list(crossdock.hf.exchange_of(model).local_experts)
    return {name: value[ids] if ".experts." in name else value for name, value in values.items()}
