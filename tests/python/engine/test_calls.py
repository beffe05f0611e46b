"""The engine's results against a plain reference, bit for bit."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist

from crossdock.engine import Engine, Group, Placement, Reduction
from crossdock.errors import CapacityError

from .reference import Batch, gather, round_trip, same_bits, settled

CLUSTERS = pytest.mark.parametrize("nodes", [[1], [3], [2, 2]], ids=str)
TOKENS = [9, 0, 17, 4]
DTYPE_NAMES = "bfloat16 float16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 bool float8_e4m3fn"
DTYPE_NAMES += " float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


@CLUSTERS
def test_the_expert_layout(run_ranks, device, nodes):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        assert (engine.rank, engine.size, engine.nodes) == (world.rank, world.size, len(nodes))
        assert bool(engine.transport().provider) == (len(nodes) > 1)
        for seed, (dtype, alignment) in enumerate([(torch.bfloat16, 1), (torch.float16, 4), (torch.float32, 3)]):
            batch = Batch.random(TOKENS[: world.size], dtype=dtype, seed=seed)
            x, ids, weights = batch.of(world)
            got = engine.dispatch(x.requires_grad_(), ids, weights=weights, alignment=alignment)
            places = batch.expert_rows(world.rank, alignment)
            same_bits(got.rows, gather(batch.x, places))
            same_bits(got.weights, torch.tensor([batch.weights[at[0]][at[1:]] if at else 0.0 for at in places]))
            counts = [len(batch.selections(expert)) for expert in batch.local_experts(world.rank)]
            same_bits(got.counts, torch.tensor(counts))
            assert got.route.host_counts == counts
            assert (got.ids, got.scales, got.masked_ranks, got.rows.requires_grad) == (None, None, (), False)

            expected = batch.combined(world.rank)
            same_bits(engine.combine(got.rows, got.route, weights).rows, expected)
            same_bits(engine.combine(got.rows.clone(), got.route, use_dispatched_weights=True).rows, expected)
            out = torch.empty_like(x)
            back = engine.combine(got.rows, got.route, biases=[x, -x / 3], row_values=got.weights, out=out)
            assert back.rows is out
            same_bits(out, batch.combined(world.rank, weighted=False, biases=[x.cpu(), -x.cpu() / 3]))
            same_bits(back.slot_values, weights * (ids >= 0))

            wide = [ids.repeat(1, 5) for ids in batch.ids]
            again = engine.dispatch_along(wide[world.rank].to(world.device), got.route, scales=x)
            same_bits(again.rows, gather(wide, places))
            same_bits(again.scales, got.rows)
            assert again.route is got.route

    run_ranks(work, sum(nodes), nodes=nodes)


@CLUSTERS
def test_the_rank_layout_and_a_routes_tables(run_ranks, device, nodes):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        batch = Batch.random(TOKENS[: world.size])
        x, ids, weights = batch.of(world)
        experts, received = batch.local_experts(world.rank), batch.received(world.rank)
        local = [[experts.index(e) if e in experts else -1 for e in batch.ids[s][t].tolist()] for s, t in received]
        local = torch.tensor(local, dtype=torch.int32)

        got = engine.dispatch(x, ids.int(), weights=weights, layout="rank")
        same_bits(got.rows, gather(batch.x, received))
        same_bits(got.ids, local)
        same_bits(got.weights, gather(batch.weights, received) * (local >= 0))
        same_bits(got.route.expert_starts, torch.empty(0, dtype=torch.int64))
        owners = [{batch.owner[e] for e in row if e >= 0} for row in ids.tolist()]
        visits = torch.tensor([len(ranks) for ranks in owners]).reshape(-1, 1)
        same_bits(engine.combine(got.rows, got.route).rows, (x.cpu().float() * visits + 0).to(x.dtype))

        route = engine.dispatch(x, ids, alignment=4).route
        places, count = batch.expert_rows(world.rank, 4), len(received)
        assert (route.layout, route.tokens, route.topk, route.rows) == ("expert", len(x), 3, len(places))
        assert (route.received_tokens, route.alignment, route.placement) == (count, 4, engine.placement)
        ranks = range(world.size)
        assert route.expert_starts.tolist() == [places.index(batch.selections(e)[0]) for e in experts]
        assert route.counts_from.tolist() == [[(batch.ids[s] == e).sum() for e in experts] for s in ranks]
        assert route.source_starts.tolist() == [sum(s < rank for s, _ in received) for rank in range(world.size + 1)]
        assert route.source_tokens[:count].tolist() == [token for _, token in received]
        same_bits(route.local_experts[:count], local)
        row_of = {place: row for row, place in enumerate(places)}
        assert route.slot_rows[:count].tolist() == [[row_of.get((*at, k), -1) for k in range(3)] for at in received]
        assert copy.deepcopy(route) is weakref.ref(route)()

    run_ranks(work, sum(nodes), nodes=nodes)


def test_every_dtype_travels_as_bytes_from_any_strides(run_ranks, device):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        batch = Batch.random([7, 5])
        places = batch.expert_rows(world.rank)
        ids = batch.ids[world.rank].to(world.device).t().contiguous().t()
        views = [lambda m: m, lambda m: m[:, 3:9], lambda m: m[:, ::2], lambda m: m[:1].expand(len(m), -1)]
        views += [lambda m: m[:, 2:3], lambda m: m.as_strided(m.shape, (1, len(m)))]
        for dtype in [getattr(torch, name) for name in DTYPE_NAMES.split() if hasattr(torch, name)]:
            torch.manual_seed(0)
            top = 2 if dtype == torch.bool else 256
            x = [torch.randint(top, (n, 12 * dtype.itemsize), dtype=torch.uint8).view(dtype) for n in (7, 5)]
            for view in views:
                mine = view(x[world.rank].to(world.device))
                got = engine.dispatch(mine, ids, scales=mine, copy_rows=view is views[1])
                expected = gather([view(matrix) for matrix in x], places)
                same_bits(got.rows, expected)
                same_bits(got.scales, expected)

    run_ranks(work, 2)


def test_each_reduction_rounds_where_it_says(run_ranks, device):
    def work(world):
        engine = Engine(world.group, 4, device=world.device)
        x = torch.ones(1, 8, dtype=torch.bfloat16, device=world.device)

        def total(ids, outputs, reduction):
            got = engine.dispatch(x, torch.tensor([ids], device=world.device))
            return engine.combine(got.rows * outputs[world.rank], got.route, reduction=reduction).rows[0, 0].item()

        # BF16 has no 257, and FP32 no 2^24 + 1.
        sums = [total([0, 1, 2, 3], [256, 1, 1, 0], reduction) for reduction in ("exact", "nested", Reduction(True))]
        orders = [Reduction(per_rank=True, order=order) for order in ("ascending", "last_slot")]
        return sums + [total([2, 1, 0], [1, 2.0**25, -(2.0**25), 0], order) for order in orders]

    assert run_ranks(work, 4, nodes=[2, 2]) == [[258, 256, 258, 0, 1]] * 4


@pytest.mark.parametrize("copy_rows", [False, True])
def test_outputs_of_fixed_size(run_ranks, device, copy_rows):
    def work(world):
        engine = Engine(world.group, 6, device=world.device, copy_rows=copy_rows)
        batch = Batch.random([6, 9])
        x, ids, weights = batch.of(world)
        stride = 1 << 14
        got = engine.dispatch(x, ids, expert_stride=stride, alignment=4)
        outputs = engine.empty_for(got.route, x.shape[1], x.dtype)
        assert outputs.shape == got.rows.shape == (3 * stride, 40)
        for index, expert in enumerate(batch.local_experts(world.rank)):
            places = batch.selections(expert)
            places += [None] * (-len(places) % 4)
            rows = slice(index * stride, index * stride + len(places))
            same_bits(got.rows[rows], gather(batch.x, places))
            outputs[rows] = got.rows[rows]
        same_bits(engine.combine(outputs, got.route, weights).rows, batch.combined(world.rank))

        got = engine.dispatch(x, ids, layout="rank", capacity=50)
        received = batch.received(world.rank)
        same_bits(got.rows[: len(received)], gather(batch.x, received))
        assert got.ids.shape == (50, 3) and (got.ids[len(received) :] == -1).all()
        with pytest.raises(CapacityError), settled(engine):
            engine.dispatch(x, ids, capacity=1 if world.rank == 1 else 100)
        round_trip(engine, world)

    run_ranks(work, 2)


@pytest.mark.parametrize("nodes", [[2], [1, 1]], ids=str)
def test_asynchronous_calls(run_ranks, device, nodes):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        batches = [Batch.random([30, 20], seed=seed) for seed in range(4)]
        if world.rank == 1:
            dist.barrier()
        calls = []
        for index, batch in enumerate(batches):
            x, ids, _ = (tensor.clone() for tensor in batch.of(world))
            calls.append(engine.dispatch_async(x, ids, copy_inputs=index % 2 == 1))
            if index % 2 == 1:
                x.zero_()
            del x, ids
            torch.full((30, 40), 7.0, dtype=torch.bfloat16, device=world.device)  # Takes freed memory, if there is any.
        if world.rank == 0:
            assert not calls[0].ready()
            dist.barrier()
        for call, batch in reversed(list(zip(calls, batches, strict=True))):
            got = call.wait()
            assert call.wait() is got
            x, _, weights = batch.of(world)
            again = engine.dispatch_along_async(x, got.route)
            combined = engine.combine_async(got.rows, got.route, weights)
            same_bits(combined.wait().rows, batch.combined(world.rank))
            same_bits(again.wait().rows, gather(batch.x, batch.expert_rows(world.rank)))
            assert call.ready()

    run_ranks(work, 2, nodes=nodes)


def test_placements(run_ranks, device):
    def work(world):
        batch = Batch.random([5, 5, 5])
        batch.owner = [2, 0, 2, 0, 0, 2]
        placement = Placement(batch.owner, 3)
        x, ids, _ = batch.of(world)
        expected = gather(batch.x, batch.expert_rows(world.rank))
        same_bits(Engine(world.group, placement=placement, device=world.device).dispatch(x, ids).rows, expected)
        engine = Engine(world.group, 3, device=world.device)
        same_bits(engine.dispatch(x, ids, placement=placement).rows, expected)
        engine.placement = placement
        assert engine.num_experts == 6
        same_bits(engine.dispatch(x, ids).rows, expected)

    run_ranks(work, 3)


def test_a_placement_is_a_value():
    placement = Placement.blocks(5, 2)
    assert placement.rank_of_expert == [0, 0, 0, 1, 1]
    assert (placement.rank_of(3), placement.local_index_of(4), placement.experts_of(1)) == (1, 1, [3, 4])
    assert {pickle.loads(pickle.dumps(placement)), Placement(torch.tensor([0, 0, 0, 1, 1]), 2)} == {placement}
    assert placement.among([1]) == Placement.blocks(5, 1) != placement
    for bad in (lambda: placement.rank_of(5), lambda: placement.experts_of(-1), lambda: Placement([0, 2], 2)):
        with pytest.raises(ValueError):
            bad()


def test_subgroups_and_other_launchers_side_by_side(run_ranks, device):
    def work(world):
        def all_gather(mine):
            parts = [None] * world.size
            dist.all_gather_object(parts, mine)
            return parts

        pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        groups = [None, pairs[world.rank % 2], Group(world.rank, world.size, all_gather)]
        engines = [Engine(group, 6, device=world.device) for group in groups]
        assert (engines[1].rank, engines[1].size) == (world.rank // 2, 2)
        with pytest.raises(ValueError, match="that this rank belongs to"):
            Engine(pairs[1 - world.rank % 2], 6)
        engines.pop(0).barrier()
        dist.destroy_process_group()
        for seed in range(3):
            for engine in engines:
                round_trip(engine, world, seed)
        round_trip(Engine(None, 6, device=world.device), world)

    run_ranks(work, 4, nodes=[3, 1])


def test_24_ranks_on_three_nodes(run_ranks):
    def work(world):
        batch = Batch.random([2] * 24, experts=48, topk=8)
        x, ids, weights = batch.of(world)
        engine = Engine(world.group, 48)
        got = engine.dispatch(x, ids)
        same_bits(engine.combine(got.rows, got.route, weights).rows, batch.combined(world.rank))
        return engine.node_of_rank

    assert run_ranks(work, 24, nodes=[8, 8, 8]) == [[0] * 8 + [1] * 8 + [2] * 8] * 24
