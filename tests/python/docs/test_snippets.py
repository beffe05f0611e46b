"""Runs the manual's Python snippets on two ranks, a page at a time."""

import os
import re

import pytest
import torch

import crossdock
import crossdock.nn

from . import pages
from .accounts import SNIPPETS, RunBy


def account_of(snippet):
    return next((account for piece, account in SNIPPETS.items() if piece in snippet.text), None)


def names_taken_for_granted(world):
    x = torch.randn(4 + world.rank, 2048)
    weights, expert_ids = torch.randn(len(x), 8).softmax(1).topk(2)
    ex = crossdock.Exchange(world.group, num_experts=8)
    ex.dispatch(x, expert_ids)
    return {
        "crossdock": crossdock,
        "torch": torch,
        "group": world.group,
        "ex": ex,
        "x": x,
        "expert_ids": expert_ids,
        "weights": weights,
        "experts": lambda rows, counts: rows,
        "shared_expert": torch.relu,
        "train_step": lambda: ex.dispatch(x, expert_ids),
    }


def names_for_transformers(world):
    """A tiny model in a folder of the published one's name."""
    from hf import models

    if world.rank == 0:
        models.build().save_pretrained("Qwen/Qwen3-30B-A3B")
    torch.distributed.barrier(world.group)
    prompts = models.batch(world.rank)
    batches = [prompts | {"max_new_tokens": 2}] * world.rank
    my = {"my_prompts": prompts, "my_batch": prompts | {"labels": prompts["input_ids"]}, "my_batches": batches}
    return my | {"device": world.device, "answers": []}


def run_snippets(world, snippets):
    os.chdir(world.folder)
    names = names_for_transformers(world) if any("crossdock.hf" in snippet.text for snippet in snippets) else {}
    for snippet in snippets:
        names.update(names_taken_for_granted(world))
        exec(compiled(snippet), names)


def compiled(snippet):
    """Tracebacks then give the page's own line numbers."""
    return compile("\n" * (snippet.line - 1) + snippet.text, pages.ROOT / snippet.page, "exec")


@pytest.mark.parametrize("page", [page for page in pages.PAGES if pages.snippets(page)])
def test_snippets_work(page, run_ranks):
    snippets = pages.snippets(page)
    for snippet in snippets:
        compiled(snippet)
        account = account_of(snippet)
        if account is None:
            # Another package, such as Ray, might reach other machines.
            imported = set(re.findall(r"^ *(?:import|from) (\w+)", snippet.text, re.MULTILINE))
            assert imported <= {"crossdock", "torch"}, f"add to tests/python/docs/accounts.py: {snippet}"
        elif isinstance(account, RunBy):
            assert account.holds_for(snippet), f"{account.file} no longer runs {snippet}"
    if runnable := [snippet for snippet in snippets if account_of(snippet) is None]:
        run_ranks(run_snippets, 2, runnable, env={"HF_HUB_OFFLINE": "1"})
