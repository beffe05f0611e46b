"""One rank of the Megatron suite, which run.py starts. Rank 0 prints the results as JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import crossdock
import deep_ep
from crossdock.megatron import run_on_cpu
from python_ranks import largest

EXPERT_WIDTH = 128
# The calls through which each dispatcher's rows travel, forward and backward.
COMMUNICATION: dict[str, tuple[object, list[str]]] = {
    "alltoall": (dist, ["all_to_all_single"]),
    "deepep": (deep_ep.Buffer, ["get_dispatch_layout", "dispatch", "combine"]),
    "hybridep": (deep_ep.HybridEPBuffer, ["dispatch_with_permute", "combine_with_unpermute"]),
}


def build_layer(name: str, options: argparse.Namespace) -> nn.Module:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    flex = {} if name == "alltoall" else {"moe_flex_dispatcher_backend": name}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=options.hidden,
        num_attention_heads=1,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        params_dtype=torch.bfloat16,
        bf16=True,
        use_cpu_initialization=True,
        perform_initialization=name == "alltoall",  # The others take its weights.
        expert_model_parallel_size=dist.get_world_size(),
        num_moe_experts=options.experts,
        moe_ffn_hidden_size=EXPERT_WIDTH,
        moe_router_topk=options.topk,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="flex" if flex else "alltoall",
        **flex,
    )
    spec = get_gpt_layer_local_spec(num_experts=options.experts).submodules.mlp
    # A description in some releases, and a function in others.
    layer: nn.Module = spec(config=config) if isinstance(spec, partial) else build_module(spec, config=config)
    return layer


def step(layer: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = layer(x.detach().requires_grad_())[0]
    torch.autograd.backward(y, x)
    return y.detach()


@contextlib.contextmanager
def timing_calls(owner: object, names: list[str], barrier: Callable[[], None]) -> Iterator[list[float]]:
    """Ranks are lined up before each call, or waiting for the slower one's experts would count as communication."""
    laps: list[float] = []

    def timed(call: Callable[..., object]) -> Callable[..., object]:
        def wrapper(*args: Any, **kwargs: Any) -> object:
            barrier()
            start = perf_counter()
            result = call(*args, **kwargs)
            laps.append(perf_counter() - start)
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield laps


def race(options: argparse.Namespace) -> dict[str, float]:
    layers = {name: build_layer(name, options) for name in COMMUNICATION}
    for layer in layers.values():
        for own, shared in zip(layer.parameters(), layers["alltoall"].parameters(), strict=True):
            own.data = shared.data
    barrier = crossdock.Exchange(dist.group.WORLD, options.experts).barrier
    times: dict[str, list[float]] = {f"{name}_{part}": [] for name in layers for part in ("step", "communication")}
    for _ in range(options.warmup + options.iterations):
        x = torch.randn(options.tokens, 1, options.hidden).bfloat16()
        outputs = {}
        for name, layer in layers.items():
            barrier()
            start = perf_counter()
            outputs[name] = step(layer, x)
            times[f"{name}_step"].append(perf_counter() - start)
            layer.zero_grad()
            with timing_calls(*COMMUNICATION[name], barrier) as laps:
                step(layer, x)
            times[f"{name}_communication"].append(sum(laps))
            layer.zero_grad()
            scale = float(outputs["alltoall"].abs().max())
            torch.testing.assert_close(outputs[name], outputs["alltoall"], rtol=0, atol=0.03 * scale)
    return {name: statistics.median(largest(laps[options.warmup :])) * 1e6 for name, laps in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["race"])
    parser.add_argument("--layout", choices=["expert"])
    parser.add_argument("--store", required=True)
    for name in ("tokens", "hidden", "experts", "topk", "iterations", "warmup", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    if not run_on_cpu():
        sys.exit("this suite measures the CPU; run it with CUDA_VISIBLE_DEVICES= to hide the GPUs")
    from megatron.core import parallel_state

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{options.store}", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks, create_gloo_process_groups=False)
    torch.manual_seed(options.seed + rank)
    results = race(options)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
