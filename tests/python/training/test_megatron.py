"""Megatron-Core's MoELayer on our deep_ep, against the same layer with its own alltoall dispatcher."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import deep_ep
from crossdock.megatron import run_on_cpu

from .gate import FLEX_BACKENDS, needs_megatron

HIDDEN, EXPERTS = 32, 6
CASES = {
    "plain": {},
    "bf16": {"params_dtype": torch.bfloat16, "bf16": True},
    "auxiliary loss": {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1},
    "groups and a shared expert": {
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": 3,
        "moe_router_group_topk": 2,
        "moe_shared_expert_intermediate_size": 8,
    },
    "dropped tokens": {"moe_expert_capacity_factor": 0.6},
    "recomputed": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "all tokens to rank 0": {},
}


def build_layer(device, ep, backend, **options):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    defaults = {"moe_router_load_balancing_type": "none", "moe_token_dispatcher_type": "alltoall"}
    if options.get("tensor_model_parallel_size", 1) > 1:
        # There alltoall gathers tensors of different sizes, which Gloo cannot.
        defaults["moe_token_dispatcher_type"] = "allgather"
    if backend is not None:
        defaults |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_cpu_initialization=True,
        init_method_std=0.2,
        expert_model_parallel_size=ep,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=16,
        moe_router_topk=2,
        moe_router_dtype="fp32",
        **defaults | options,
    )
    spec = get_gpt_layer_local_spec(num_experts=EXPERTS).submodules.mlp
    # A description in some releases, and a function in others.
    layer = spec(config=config) if isinstance(spec, functools.partial) else build_module(spec, config=config)
    layer.set_layer_number(1)
    return layer.to(device)


def step(world, ep, backend, case, options, tokens):
    """The output and all gradients."""
    torch.manual_seed(world.rank)
    layer = build_layer(world.device, ep, backend, **options)
    x, cotangent = torch.randn(2, tokens, 2, HIDDEN).to(world.device, layer.config.params_dtype)
    if case == "all tokens to rank 0":
        x = x.abs()
        layer.router.weight.data[2:] -= 1
    x = x.clone().requires_grad_()
    y, _ = layer(x)
    y.backward(cotangent)
    return {"output": y.detach(), "input": x.grad} | {name: each.grad for name, each in layer.named_parameters()}


def compare(world, ep, cases, backends, tokens, tp=1):
    from megatron.core import parallel_state, tensor_parallel

    if not run_on_cpu():
        tensor_parallel.initialize_rng_tracker(inference_rng_tracker=True)
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep, create_gloo_process_groups=False)
    group = parallel_state.get_expert_tensor_and_model_parallel_group()

    def calls():
        return sum(engine.statistics().calls for engine in deep_ep.crossdock_engines(group))

    for case, options in cases.items():
        before = calls()
        expected = step(world, ep, None, case, options, tokens)
        assert calls() == before
        assert expected["output"].abs().max() > 0.1
        for backend in backends:
            before = calls()
            found = step(world, ep, backend, case, options, tokens)
            assert calls() >= before + 4, "a dispatch and a combine, each forward and backward"
            assert found.keys() == expected.keys()
            for name, wanted in expected.items():
                # Both take the same terms, but add them in different orders.
                tolerance = 2 * torch.finfo(torch.bfloat16).eps if case == "bf16" else 1e-5
                error = (found[name] - wanted).abs().max()
                assert error <= tolerance * wanted.abs().max(), f"{backend}, {case}: {name} is off by {error}"


pytestmark = [needs_megatron, pytest.mark.skipif(torch.cuda.is_available(), reason="these groups are Gloo's")]


@pytest.mark.parametrize("nodes", [[2], [2, 1]], ids=["ep2", "ep3"])
def test_flex_matches_alltoall(run_ranks, nodes):
    def rank(world):
        compare(world, world.size, CASES, FLEX_BACKENDS, tokens=9)

    run_ranks(rank, sum(nodes), nodes=nodes)


def test_ranks_may_have_different_numbers_of_tokens(run_ranks):
    # deepepv2 takes its own batch for the largest, which DeepEP itself would not survive either.
    run_ranks(lambda world: compare(world, 2, {"plain": {}}, ["deepep", "hybridep"], 3 + 20 * world.rank), 2)


def test_hybridep_with_padding_to_a_capacity(run_ranks):
    padded = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    run_ranks(lambda world: compare(world, 2, {"padded": padded}, ["hybridep"], 9), 2)


def test_experts_split_by_tensor_parallelism(run_ranks):
    split = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    run_ranks(lambda world: compare(world, 2, {"split": split}, FLEX_BACKENDS, 9, tp=2), 4, nodes=[2, 2])


def test_only_megatron_is_redirected_and_only_without_a_gpu(run_ranks):
    def rank(_):
        router, real = sys.modules["megatron.core.transformer.moe.router"], torch.cuda.current_device
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            assert not run_on_cpu()
            assert router.torch is torch
        assert run_on_cpu()
        assert run_on_cpu()
        assert router.torch.cuda.current_device() == torch.device("cpu")
        assert torch.cuda.current_device is real

    run_ranks(rank, 1)


def test_the_package_and_the_gates_help_import_no_framework():
    code = "import sys, crossdock.train_step.__main__; print({'torch', 'megatron'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
