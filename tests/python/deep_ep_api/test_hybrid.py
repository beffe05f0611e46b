"""HybridEPBuffer."""

import itertools
import os

import pytest
import torch

import deep_ep
from deep_ep.hybrid_ep_buffer import indices_to_map

from .reference import CLUSTERS, Case, ints, name_of, quantize, same, stack, sum32, uneven_batches, up

VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"


def dense(case, pairs):
    routing_map = torch.zeros(len(case.sources), case.experts, dtype=torch.bool)
    probs = torch.zeros(routing_map.shape, dtype=torch.float32)
    for token, slot in pairs:
        routing_map[token, case.slots[token][slot]] = True
        probs[token, case.slots[token][slot]] = case.weights[token, slot]
    return routing_map, probs


def round_trip(case, world, buffer, node_of, pad=None, limit=None, non_blocking=False, fp8=False):
    whole = [case.expanded(rank, pad or 1) for rank in range(world.size)]
    layouts = [layout[:limit] for layout in whole]
    kept = {pair for layout in layouts for pair in layout if pair}
    layout = layouts[world.rank]
    routing_map, probs = dense(case, [pair for each in whole for pair in each if pair])
    payload = quantize(case.x) if fp8 else (case.x, None)
    x, scales = (None if part is None else case.mine(part, world) for part in payload)

    def check_rows(got, sent):
        assert len(got) == (len(layout) if limit is None else limit)
        rows = [sent[pair[0]] if pair else torch.zeros_like(sent[0]) for pair in layout]
        same(got[: len(layout)], stack(rows, sent))

    tokens, recv_probs, recv_scales, per_expert, handle = buffer.dispatch_with_permute(
        hidden=x,
        routing_map=case.mine(routing_map, world),
        # What lies outside the map must not matter.
        probs=case.mine(probs.masked_fill(~routing_map, torch.nan), world),
        scaling_factor=scales,
        num_of_experts_per_rank=len(case.local_experts(world.rank)),
        pad_multiple=pad,
        num_permuted_tokens=limit,
        non_blocking=non_blocking,
    )
    check_rows(tokens, payload[0])
    if fp8:
        check_rows(recv_scales, payload[1])
    else:
        assert recv_scales is None
    weights = [float(case.weights[pair]) if pair else 0 for pair in layout]
    same(recv_probs, torch.tensor(weights + [0] * (len(tokens) - len(layout)), dtype=torch.float32))
    counts = [up(len(kept.intersection(pairs)), pad or 1) for pairs in case.selections(world.rank)]
    same(per_expert, ints(counts, dtype=torch.int64))
    assert per_expert.device == (world.device if non_blocking else torch.device("cpu"))
    assert type(handle) is tuple and len(handle) == 11
    overflowed = len(layout) < len(whole[world.rank])
    same(handle[-1], ints([overflowed]))

    backward = {"hidden": case.mine(case.x, world), "handle": handle, "pad_multiple": pad}
    rows = per_expert.sum() if limit is None else limit
    check_rows(buffer.dispatch_with_permute(**backward, num_permuted_tokens=rows)[0], case.x)

    def terms_of(token):
        slots = sorted((slot for slot in range(case.topk) if (token, slot) in kept), key=case.slots[token].__getitem__)
        ranks = itertools.groupby(slots, case.ranks_of(token).__getitem__)
        sums = [(rank, sum32([case.output(token, slot) for slot in group], case.x)) for rank, group in ranks]
        nodes = itertools.groupby(sums, lambda pair: node_of[pair[0]])
        return [sum32([row for _, row in group], case.x) for _, group in nodes]

    outputs = case.expanded_outputs(layout, len(tokens)).to(world.device)
    sums, dense_probs = buffer.combine_with_unpermute(hidden=outputs, probs=recv_probs, handle=handle, pad_multiple=pad)
    same(sums, case.combined(world.rank, terms_of))
    same(dense_probs, dense(case, kept)[1][list(case.span(world.rank))])
    assert buffer.combine_with_unpermute(hidden=outputs, handle=handle)[1] is None
    return overflowed


def buffer_of(world):
    return deep_ep.HybridEPBuffer(group=world.group, hidden_dim=8, max_num_of_tokens_per_rank=2, num_local_experts=1)


def every_mode(world, nodes):
    buffer, node_of = buffer_of(world), [node for node, size in enumerate(nodes) for _ in range(size)]
    limits = [(None, False), (256, False), (256, True), (8, True), (8, False), (0, True)]
    overflows = []
    for seed, (pad, (limit, non_blocking), fp8) in enumerate(itertools.product((None, 4), limits, (False, True))):
        case = Case(uneven_batches(world.size), seed=seed, unused=0.3, skewed=seed % 3 == 0, experts=12 + seed % 2)
        overflows.append(round_trip(case, world, buffer, node_of, pad, limit, non_blocking, fp8))
    assert any(overflows) and not all(overflows)
    config = buffer.configurer.buffer_config
    assert (config.hidden_dim, config.max_num_of_tokens_per_rank) == (40, 6 - world.rank)
    round_trip(Case([3] + [0] * (world.size - 1), dtype=torch.float32), world, buffer, node_of, 4, 64, True)


@pytest.mark.parametrize("nodes", CLUSTERS, ids=name_of)
def test_every_mode(run_ranks, device, nodes):
    run_ranks(every_mode, sum(nodes), nodes, nodes=nodes, timeout=600)


def domains(world):
    case = Case([4] * 4)
    for value, node_of in [("1", [0, 1, 2, 3]), (" 2 ", [0, 0, 1, 2]), ("3", [0, 0, 0, 1]), ("4", [0, 0, 0, 1])]:
        os.environ[VARIABLE] = value
        if int(value) in (2, 4):
            with pytest.warns(UserWarning, match=f"{VARIABLE} is {int(value)}, but"):
                buffer = buffer_of(world)
        else:
            buffer = buffer_of(world)
        assert buffer.runtime.engine.node_of_rank == node_of
        round_trip(case, world, buffer, node_of)
    os.environ[VARIABLE] = "eight" if world.rank == 2 else "1"
    with pytest.raises(RuntimeError, match=f"rank 2.*{VARIABLE} is 'eight'"):
        buffer_of(world)


@pytest.mark.filterwarnings("error")
def test_the_variable_sets_the_domains(run_ranks, device):
    run_ranks(domains, 4, nodes=[3, 1])


def other_row_counts(world):
    buffer, case = buffer_of(world), Case([5, 5])
    layout = case.expanded(world.rank, 1)
    routing_map, _ = indices_to_map(case.mine(case.ids, world), None, 5, 12)
    x = case.mine(case.x, world)
    tokens, *_, handle = buffer.dispatch_with_permute(hidden=x, routing_map=routing_map)
    for rows, overflow in [(len(layout) + 3, 0), (len(layout) - 1, 1)]:
        again = buffer.dispatch_with_permute(hidden=x, handle=handle, num_permuted_tokens=rows)[0]
        assert len(again) == rows and handle[-1].item() == overflow
        same(again[: len(layout)], tokens[:rows].cpu())


def test_a_handle_serves_other_row_counts(run_ranks, device):
    run_ranks(other_row_counts, 2)


def test_indices_to_map():
    case = Case([9], unused=0.4)
    routing_map, probs = dense(case, [pair for pair in case.expanded(0, 1)])
    got = indices_to_map(case.ids, case.weights.masked_fill(case.ids < 0, torch.nan), 9, case.experts)
    same(got[0], routing_map)
    same(got[1], probs)
