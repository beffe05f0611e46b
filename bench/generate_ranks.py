"""One of the two ranks of the generate suite, which run.py starts. Rank 0 prints tokens per second as JSON."""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import crossdock.hf

PROMPT_TOKENS = 16
VOCABULARY = 1024


def build(hidden: int) -> Any:
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=hidden * 3 // 8,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def time_generate(model: Any, prompts: Tensor | None, threads: int, new_tokens: int) -> float:
    """The seconds of the slower rank. A rank with no prompts sleeps."""
    torch.set_num_threads(threads)
    dist.barrier()
    start = perf_counter()
    if prompts is not None:
        text = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new_tokens)
        assert text.shape[1] == PROMPT_TOKENS + new_tokens
    seconds = torch.tensor(perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


@torch.no_grad()
def race(whole: Any, sharded: Any, batch: int, options: argparse.Namespace) -> dict[str, float]:
    rank = dist.get_rank()
    prompts = torch.randint(VOCABULARY, (batch, PROMPT_TOKENS), generator=torch.Generator().manual_seed(batch))
    mine = prompts.chunk(2)[rank]
    torch.testing.assert_close(sharded(mine).logits, whole(mine).logits, rtol=1e-3, atol=1e-3)
    entrants = {
        "sharded": (sharded, mine, 1),
        "one_process": (whole, prompts if rank == 0 else None, 2),
        "two_copies": (whole, mine, 1),
    }
    for entrant in entrants.values():
        time_generate(*entrant, 2)
    laps: dict[str, list[float]] = {name: [] for name in entrants}
    for round_number in range(options.rounds):
        for name in list(entrants)[:: -1 if round_number % 2 else 1]:
            laps[name].append(time_generate(*entrants[name], options.new_tokens))
    return {f"{name}_{batch}": batch * options.new_tokens / statistics.median(times) for name, times in laps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--batches", type=int, nargs="+", required=True)
    for name in ("hidden", "new-tokens", "rounds"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{options.store}", rank=rank, world_size=2)
    whole = build(options.hidden)
    sharded = crossdock.hf.shard_experts(copy.deepcopy(whole))
    results: dict[str, float] = {}
    for batch in options.batches:
        results |= race(whole, sharded, batch, options)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
