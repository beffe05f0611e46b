"""V1's low-latency mode."""

import contextlib
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep

from . import test_v1
from .reference import CLUSTERS, Case, ints, name_of, quantize, same, uneven_batches

FORMATS = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]


def buffer_of(world, **options):
    return deep_ep.Buffer(world.group, num_rdma_bytes=1 << 20, low_latency_mode=True, **options)


@contextlib.contextmanager
def raises(buffer, words):
    """Allows for a GPU's deferred errors, and clears them."""
    with pytest.raises(RuntimeError, match=words):
        try:
            yield
        finally:
            buffer.synchronize()


class Trip:
    """One batch's way there and back. Each half returns what finishes and checks it."""

    def __init__(self, case, world, buffer, most, masked=()):
        self.case, self.world, self.buffer, self.most, self.masked = case, world, buffer, most, masked
        self.block = world.size * most
        selections = case.selections(world.rank)
        self.selections = [[pair for pair in pairs if case.sources[pair[0]][0] not in masked] for pairs in selections]

    def dispatch(self, fp8=False, round_scale=False, ue8m0=False, asynchronous=False, hook=False):
        case, world = self.case, self.world
        x, ids = case.mine(case.x, world), case.mine(case.ids, world)
        stats = torch.ones(len(self.selections), dtype=torch.int32, device=world.device)
        results = self.buffer.low_latency_dispatch(
            x, ids, self.most, case.experts, stats, None, fp8, round_scale, ue8m0, asynchronous, hook
        )
        self.handle = results[2]
        if not asynchronous:
            x.fill_(torch.nan)
            ids.fill_(0)

        def check():
            finish(*results[3:], asynchronous, hook)
            self._check_arrivals(results[0], quantize(case.x, round_scale, ue8m0) if fp8 else (case.x,))
            same(results[1], ints(map(len, self.selections)))
            same(stats, results[1].cpu() + 1)

        return check

    def _check_arrivals(self, recv_x, payload):
        case, local = self.case, len(self.selections)
        recv_x = recv_x if len(payload) == 2 else (recv_x,)
        sources, ranges, *sizes = self.handle
        assert sizes == [self.most, case.hidden, case.experts] and sources.shape == (local, self.block)
        assert recv_x[0].is_contiguous()
        if len(payload) == 2 and local:
            assert recv_x[1].stride() == (payload[1].shape[1] * self.block, 1, self.block)
        for got, sent in zip(recv_x, payload, strict=True):
            assert (got.dtype, got.shape) == (sent.dtype, (local, self.block, sent.shape[1]))
            for expert, pairs in enumerate(self.selections):
                same(got[expert, : len(pairs)], sent[[token for token, _ in pairs]])
        assert (ranges.dtype, ranges.shape) == (torch.int64, (local, case.ranks))
        for expert, pairs in enumerate(self.selections):
            ranks = [case.sources[token][0] for token, _ in pairs]
            same(sources[expert, : len(pairs)], ints(case.sources[token][1] for token, _ in pairs))
            runs = [(sum(each < rank for each in ranks) << 32) + ranks.count(rank) for rank in range(case.ranks)]
            assert ranges[expert].tolist() == runs

    def combine(self, zero_copy=False, asynchronous=False, hook=False, with_out=False):
        case, world = self.case, self.world
        layout = [row for pairs in self.selections for row in pairs + [None] * (self.block - len(pairs))]
        x = case.expanded_outputs(layout, len(layout)).view(len(self.selections), self.block, case.hidden)
        x = x.to(world.device)
        if zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(self.handle)[:] = x
            x.fill_(torch.nan)
        ids = case.mine(case.ids, world)
        weights = case.mine(case.weights.masked_fill(case.ids < 0, torch.nan), world)
        out = torch.empty_like(case.mine(case.x, world)) if with_out else None
        sums, *rest = self.buffer.low_latency_combine(
            x, ids, weights, self.handle, not zero_copy, zero_copy, asynchronous, hook, out
        )
        if not asynchronous:
            x.fill_(torch.nan)
            weights.fill_(torch.nan)

        def check():
            finish(*rest, asynchronous, hook)
            assert out is None or sums is out
            same(sums, case.combined(world.rank, lambda token: case.low_latency_terms(token, self.masked)))

        return check

    def run(self, *form, **flags):
        self.dispatch(*form, **flags)()
        self.combine(**flags)()


def finish(event, hook, asynchronous, with_hook):
    assert (event.event is not None, hook is not None) == (asynchronous, with_hook)
    if asynchronous:
        event.current_stream_wait()
    if with_hook:
        assert hook() is None


def every_mode(world):
    buffer = buffer_of(world)
    waits = [(False, False), (True, False), (False, True)]
    for seed, (form, wait, zero_copy, with_out) in enumerate(itertools.product(FORMATS, waits, (0, 1), (0, 1))):
        trip = Trip(Case(uneven_batches(world.size, 4), hidden=640, seed=seed), world, buffer, 4)
        trip.dispatch(*form, *wait)()
        trip.combine(zero_copy, *wait, with_out)()


@pytest.mark.parametrize("nodes", CLUSTERS, ids=name_of)
def test_every_mode(run_ranks, device, nodes):
    run_ranks(every_mode, sum(nodes), nodes=nodes, timeout=600)


def with_ids(case, ids):
    case.ids = torch.tensor(ids).expand(len(case.sources), -1).clone()
    return case


def odd_shapes(world):
    buffer = buffer_of(world)
    zero_row = Case([2, 2, 2], hidden=136)
    zero_row.x[0] = 0
    for case, most in [
        *((Case([2, 1, 2], hidden=hidden), 2) for hidden in (1, 7, 136, 2880, 3584)),
        *((Case([2, 1, 2], experts=64, topk=topk), 3) for topk in (1, 12, 16, 33)),
        (with_ids(Case([2, 2, 2], experts=8, topk=3), [2, 5, 7]), 2),
        (Case([2, 2, 2], experts=2, topk=2), 2),
        (with_ids(Case([2, 0, 0], experts=6, topk=2), [2, 4]), 2),
        (Case([0, 0, 0]), 2),
        (zero_row, 2),
        (Case([2, 1, 2], dtype=torch.float16), 2),
        (Case([2, 1, 2], dtype=torch.float32), 2),
    ]:
        Trip(case, world, buffer, most).run()
        Trip(case, world, buffer, most).run(True, True, True, hook=True)
        Trip(case, world, buffer, most).run(True)


def test_h04_h05_h06_h07_shapes_and_types_that_deepep_refuses(run_ranks, device):
    run_ranks(odd_shapes, 3, nodes=[2, 1])


def changing_sizes(world):
    buffer = buffer_of(world)
    for seed, (hidden, most) in enumerate(zip(itertools.cycle((128, 256)), (1, 8, 2, 8, 1) * 2)):
        Trip(Case([most] * 2, hidden=hidden, seed=seed), world, buffer, most).run(hook=seed % 3 == 0)


def test_h40_the_limit_and_the_width_change_without_cleaning(run_ranks, device):
    run_ranks(changing_sizes, 2)


def alternating(world):
    buffer = buffer_of(world)
    trips = [
        Trip(Case([tokens] * 2, hidden=128, experts=4, topk=2, seed=tokens), world, buffer, 2) for tokens in (1, 2)
    ]
    for turn in torch.randint(4, (200,), generator=torch.Generator().manual_seed(0)).tolist():
        trips[turn % 2].run(hook=turn > 1)


def test_h27_two_batches_alternate_for_200_trips(run_ranks, device):
    run_ranks(alternating, 2)


def one_hot_expert(world):
    trip = Trip(with_ids(Case([64] * 4, hidden=128, experts=4, topk=1), [0]), world, buffer_of(world), 64)
    if world.rank == 0:
        time.sleep(0.1)
    trip.run(hook=True)


def test_h09_every_token_selects_one_expert_of_a_slow_rank(run_ranks, device):
    run_ranks(one_hot_expert, 4, nodes=[2, 2])


def too_many_rows(world):
    buffer = buffer_of(world)
    limit = "num_max_dispatch_tokens_per_rank" if world.device.type == "cpu" else "max_tokens"
    with raises(buffer, f"rank 1.*5 tokens.*{limit} is 4"):
        Trip(Case([4, 5]), world, buffer, 4).run()
    Trip(Case([4, 4]), world, buffer, 4).run()
    # An expert named twice counts twice, so eight rows meet a block of four.
    twice = with_ids(Case([2, 2], experts=4, topk=2), [1, 1])
    with raises(buffer, "rank 0.*8 rows arrive for local expert 1"):
        Trip(twice, world, buffer, 2).run(hook=True)
    Trip(twice, world, buffer, 4).run()


def test_h11_h14_too_many_rows_are_an_error_after_which_the_buffer_works(run_ranks, device):
    run_ranks(too_many_rows, 2)


def committed_bytes(world, experts):
    buffer, case = buffer_of(world), with_ids(Case([8] * 4, hidden=4096, experts=experts, topk=2), [0, 1])
    Trip(case, world, buffer, 8).run()
    return buffer.runtime.engine.statistics().heap.peak_committed


def test_h15_memory_follows_the_rows_that_arrive_not_the_experts(run_ranks):
    few, many = (max(run_ranks(committed_bytes, 4, experts)) for experts in (8, 256))
    assert many - few < 64 * 32 * 8192 / 2


def in_flight(world):
    buffer = buffer_of(world)
    trips = [Trip(Case([1 + seed, 2], seed=seed), world, buffer, 4) for seed in range(3)]
    Trip(Case([1, 1]), world, buffer, 4).run()

    def rank_1_after_rank_0(send):
        """This hangs if a call with a hook waits for the other rank."""
        if world.rank == 1:
            dist.barrier()
        checks = [send(trip) for trip in trips]
        if world.rank == 0:
            dist.barrier()
        for check in reversed(checks):
            check()

    with torch.inference_mode():
        rank_1_after_rank_0(lambda trip: trip.dispatch(hook=True))
    trips.reverse()
    rank_1_after_rank_0(lambda trip: trip.combine(zero_copy=world.device.type == "cuda", hook=True))
    for turn in torch.randint(3, (200,), generator=torch.Generator().manual_seed(0)).tolist():
        trips[turn].combine(hook=turn == 1)()

    with torch.inference_mode():
        check = trips[0].dispatch(True, hook=True)
    check()
    check()


@pytest.mark.parametrize("nodes", [[2], [1, 1]], ids=name_of)
def test_h28_hooks_only_send_and_any_number_may_be_in_flight(run_ranks, device, nodes):
    run_ranks(in_flight, 2, nodes=nodes)


def switching_modes(world):
    buffer, case = deep_ep.Buffer(world.group, 1 << 20, 1 << 20, True), Case([2, 0])
    for turn in range(50):
        test_v1.round_trip(case, world, buffer, (case.x,))
        if turn % 2:
            time.sleep(0.02 * world.rank)
            buffer.clean_low_latency_buffer(2, case.hidden, case.experts)
        Trip(case, world, buffer, 2).run()


def test_h29_modes_alternate_with_or_without_cleaning(run_ranks, device):
    run_ranks(switching_modes, 2)


def dropped_slots_and_waits(world):
    buffer, case = buffer_of(world), Case([3, 3], unused=0)
    x, ids, weights = (case.mine(each, world) for each in (case.x, case.ids, case.weights))
    costs = torch.zeros(2, dtype=torch.int64)
    if world.rank == 1:
        dist.barrier()
        time.sleep(1)
    recv_x, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, 3, 12, None, costs, False, return_recv_hook=True)
    if world.rank == 0:
        dist.barrier()
    hook()
    assert world.rank == 1 or costs[1] > 1e7 > costs[0]
    ids[:, 1:] = -1
    same(buffer.low_latency_combine(recv_x, ids, weights, handle)[0], (0 + x.float() * weights[:, :1]).bfloat16())


def test_wait_costs_and_slots_dropped_after_dispatch(run_ranks):
    run_ranks(dropped_slots_and_waits, 2)


def masks_of(buffer, world):
    status = torch.full((world.size,), 9, dtype=torch.int32, device=world.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def ranks_fall_silent(world):
    """Rank 1 at dispatch, rank 2 at combine and rank 3 at cleaning."""
    buffer, case = buffer_of(world, enable_shrink=True, explicitly_destroy=True), Case([3] * 5, experts=10)
    Trip(case, world, buffer, 3).run()
    assert masks_of(buffer, world) == [0] * 5
    buffer.runtime.engine.timeout = 3
    if world.rank != 1:
        trip = Trip(case, world, buffer, 3, masked={1})
        trip.dispatch(hook=True)()
        assert masks_of(buffer, world) == [0, 1, 0, 0, 0]
    if world.rank not in (1, 2):
        trip.masked = {1, 2}
        trip.combine()()
        assert masks_of(buffer, world) == [0, 1, 1, 0, 0]
    if world.rank not in (1, 2, 3):
        buffer.clean_low_latency_buffer(3, case.hidden, case.experts)
        assert masks_of(buffer, world) == [0, 1, 1, 1, 0]
        Trip(case, world, buffer, 3, masked={1, 2, 3}).run(True)
        buffer.runtime.engine.timeout = 60
    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    assert masks_of(buffer, world) == [0] * 5
    Trip(case, world, buffer, 3).run(hook=True)
    buffer.destroy()


@pytest.mark.parametrize("nodes", [[5], [3, 2]], ids=name_of)
def test_silent_ranks_are_masked_and_can_come_back(run_ranks, device, nodes):
    run_ranks(ranks_fall_silent, 5, nodes=nodes)


def masked_by_hand(world):
    buffer, other, case = buffer_of(world, enable_shrink=True), buffer_of(world), Case([3] * 3)
    with pytest.raises(RuntimeError, match="enable_shrink"):
        other.low_latency_clean_mask_buffer()
    if world.rank == 0:
        # Masks are local, and one that is lifted before any call changes nothing.
        buffer.low_latency_update_mask_buffer(1, True)
        assert masks_of(buffer, world) == [0, 1, 0]
        buffer.low_latency_update_mask_buffer(1)
    Trip(case, world, buffer, 3).run()
    dist.barrier()
    if world.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        Trip(case, world, buffer, 3, masked={2}).run()
        assert masks_of(buffer, world) == [0, 0, 1]
    Trip(case, world, other, 3).run()
    buffer.low_latency_update_mask_buffer(2, False)
    buffer.clean_low_latency_buffer(3, case.hidden, case.experts)
    Trip(case, world, buffer, 3).run()
    assert masks_of(buffer, world) == [0, 0, 0]


def test_ranks_are_masked_and_unmasked_by_hand(run_ranks, device):
    run_ranks(masked_by_hand, 3)


def lifted_one_by_one(world):
    buffer, case = buffer_of(world, enable_shrink=True), Case([3] * 4)
    Trip(case, world, buffer, 3).run()
    dist.barrier()
    if world.rank < 2:
        for rank, masked in (2, True), (3, True):
            buffer.low_latency_update_mask_buffer(rank, masked)
        Trip(case, world, buffer, 3, masked={2, 3}).run()
        buffer.low_latency_update_mask_buffer(2, False)
        Trip(case, world, buffer, 3, masked={2, 3}).run()
        assert masks_of(buffer, world) == [0, 0, 1, 1]
    dist.barrier()
    buffer.low_latency_update_mask_buffer(3, False)
    Trip(case, world, buffer, 3).run()
    assert masks_of(buffer, world) == [0] * 4


def test_masks_may_be_lifted_one_by_one(run_ranks, device):
    run_ranks(lifted_one_by_one, 4, timeout=60)


def lifted_for_a_dead_rank(world):
    buffer, case = buffer_of(world, enable_shrink=True), Case([3] * 3)
    Trip(case, world, buffer, 3).run()
    buffer.runtime.engine.barrier()
    if world.rank == 2:
        os._exit(0)
    Trip(case, world, buffer, 3, masked={2}).run()
    masks, engine = buffer._masks, buffer.runtime.engine
    while not masks._sees_an_exit(engine):
        time.sleep(0.01)
    if world.rank == 0:
        # As on another machine.
        masks._processes[0] = masks._processes[0]._replace(scope="elsewhere")
    engine.rebuild = lambda: pytest.fail("the process group was used")
    for hook in False, True:
        buffer.low_latency_clean_mask_buffer()
        Trip(case, world, buffer, 3, masked={2}).run(hook=hook)
        assert masks_of(buffer, world) == [0, 0, 1]


def test_a_rank_that_has_exited_stays_masked(run_ranks, device):
    run_ranks(lifted_for_a_dead_rank, 3, may_die=[2], timeout=60)
