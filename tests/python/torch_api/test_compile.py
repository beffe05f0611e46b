"""torch.compile with whole graphs. Where a rank stays eager, it also proves that both make the same calls."""

import functools
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import crossdock

from . import reference, trips
from .compiling import configured, on_first, whole
from .reference import same


def selected(given):
    return (given.ids >= 0).sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("combine", {}),
        ("dispatched", {"expert_stride": 16, "wait": True}),
        ("along", {"alignment": 4}),
        ("rank", {}),
    ],
)
def test_a_compiled_rank_beside_eager_ones(run_ranks, device, way, options):
    def work(world):
        ex = trips.exchange(world, reduction="nested")
        trip = on_first(world, lambda *tensors: trips.round_trip(ex, *tensors, way, **options))
        with configured(error_on_recompile=True):
            for seed in 0, 3, 6:  # As many tokens, but other row counts.
                trips.check(world, ex, trip, seed)

    run_ranks(work, 3, nodes=[2, 1])


def test_unused_and_duplicate_calls_are_all_made_in_order(run_ranks, device):
    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device)

        def function(x, ids):
            ex.dispatch(x[:, :3], ids)
            first, second = ex.dispatch(x, ids), ex.dispatch(x, ids)
            ex.combine(first.rows[:, :5], first.route)
            sums = [ex.combine(got.rows, got.route) for got in (second, first, first)]
            return sums[0] + sums[1] + sums[2]

        y = on_first(world, function)(given.x, given.ids)
        y.backward(given.grad)
        same(y.detach(), 3 * selected(given) * given.x.detach())
        same(given.x.grad, 3 * selected(given) * given.grad)
        with torch.inference_mode():
            same(on_first(world, function)(given.x, given.ids), y.detach())

    run_ranks(work, 2)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_h42_checkpointed_graph_with_an_idle_rank(run_ranks, device, backend):
    """The token count changes, and the rank with this backend at first receives nothing."""

    def work(world):
        ex = crossdock.Exchange(world.group, num_experts=4)

        def block(x, ids, weights):
            got = ex.dispatch(x, ids)
            ex.dispatch(x, ids)
            return ex.combine(got.rows * got.rows, got.route, weights)

        def function(*tensors):
            return checkpoint(block, *tensors, use_reentrant=False)

        compiled = whole(function, backend if world.rank == 1 else "aot_eager", dynamic=True)
        for tokens in 2, 3:
            x = 1.0 + torch.arange(tokens * 16, device=world.device).view(tokens, 16) % 7
            weights = torch.ones(tokens, 2, device=world.device)
            ids = torch.tensor([[0, tokens - 1]] * tokens, device=world.device)
            for run in compiled, function:
                y = run(x.requires_grad_(), ids, weights.requires_grad_())
                grads = torch.autograd.grad(y.sum(), (x, weights))
                with torch.no_grad():
                    same((y, *grads), (2 * x * x, 4 * x, (x * x).sum(1, keepdim=True).expand(-1, 2)))

    run_ranks(work, 2, timeout=600)


def test_routes_cross_graphs_and_die_with_their_tensors(run_ranks, device):
    def work(world):
        exchanges = trips.exchange(world), trips.exchange(world)
        given = reference.batch(world.rank, device=world.device)

        def send(ex, x, ids):
            return ex.dispatch(x, ids)

        def gather(ex, got):
            return ex.combine(got.rows, got.route), got.counts

        sends, gathers = [send, on_first(world, send)], [gather, on_first(world, gather)]

        def step(index):
            ex = exchanges[index % 5 % 2]
            got = sends[index % 2](ex, given.x, given.ids)
            if index % 3 > 0:
                y, counts = gathers[index // 2 % 2](ex, got)
                same(y.detach(), given.x.detach() * selected(given))
                same(counts, got.counts)
            if index % 3 > 1:
                same(torch.autograd.grad(y, given.x, given.grad)[0], given.grad * selected(given))

        for index in range(12):
            step(index)
        gc.collect()
        gc.disable()
        for index in range(120):
            step(index)
        for ex in exchanges:
            ex.barrier()
            assert (ex.statistics().live_routes, ex.statistics().heap.leased) == (0, 0)

    run_ranks(work, 2)


def test_bad_input_on_a_compiled_rank_raises_on_all(run_ranks):
    """On the CPU only: a GPU defers these errors."""

    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device, tracked=False)

        def function(x, ids, weights, route=False):
            got = ex.dispatch(x, ids)
            return ex.combine(got.rows, got.route if route is False else route, weights)

        good = {"x": given.x, "ids": given.ids, "weights": given.weights}
        cases = [
            ({"ids": given.ids + 7}, "expert_ids has"),
            ({"x": given.x[None]}, "x has 3 dimensions"),
            ({"weights": 0.5}, "weights has type float"),
            ({"route": None}, "route has type NoneType"),
        ]
        for change, message in cases:
            with pytest.raises(crossdock.InvalidArgumentError, match=f"rank 0.*{message}"):
                on_first(world, function, dynamic=False)(**good | (change if world.rank == 0 else {}))
        trips.check(world, ex, functools.partial(trips.round_trip, ex))

    run_ranks(work, 2)


def test_graph_breaks_are_harmless(run_ranks, device):
    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device)

        def function(x, ids, masked):
            got = ex.dispatch(x, ids, masked=masked)
            return ex.combine(torch.cat(got.rows.split(got.counts.tolist())), got.route)

        with configured(capture_dynamic_output_shape_ops=False):
            for masked in False, True:
                y = (torch.compile(function, backend="eager") if world.rank == 0 else function)(
                    given.x, given.ids, masked
                )
                same(torch.autograd.grad(y, given.x, given.grad)[0], given.grad * selected(given))

    run_ranks(work, 2)
