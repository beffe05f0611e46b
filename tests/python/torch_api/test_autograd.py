"""Gradients in eager mode."""

import functools
import gc
import itertools

import pytest
import torch
import torch._dynamo  # Checkpointing imports it, and ranks inherit it from here.
from torch.utils.checkpoint import checkpoint

import crossdock

from . import reference, trips
from .reference import same

TOPOLOGIES = [[1], [2], [3], [1, 1], [2, 2]]


@pytest.mark.parametrize("nodes", TOPOLOGIES)
def test_gradients_in_every_mode(run_ranks, device, nodes):
    def work(world):
        seeds = itertools.count()
        for reduction in "exact", "nested":
            ex = trips.exchange(world, reduction=reduction)
            for (way, power), wait in itertools.product(trips.WAYS.items(), [False, True]):
                shapes = [{}, {"capacity": 70}] + [{"alignment": 4}, {"expert_stride": 16}] * (way != "rank")
                for shape in shapes:
                    seed = next(seeds)
                    trip = functools.partial(trips.round_trip, ex, way=way, wait=wait, **shape)
                    trips.check(world, ex, trip, seed, (torch.float32, torch.bfloat16, torch.float16)[seed % 3], power)

    run_ranks(work, sum(nodes), nodes=nodes)


def test_any_subset_of_inputs_may_require_grad(run_ranks, device):
    def work(world):
        ex = trips.exchange(world)
        for way, power in trips.WAYS.items():
            wanted = reference.expected(world, ex.local_experts, power=power)
            for names in itertools.chain(
                *(itertools.combinations(["x", "weights", "bias", "gains"], n) for n in (1, 2))
            ):
                given = reference.batch(world.rank, device=world.device, tracked=False)
                leaves = [given.leaves()[name].requires_grad_() for name in names]
                y = trips.round_trip(ex, given.x, given.ids, given.weights, given.bias, given.gains, way)
                same(list(torch.autograd.grad(y, leaves, given.grad)), [wanted[name] for name in names])

    run_ranks(work, 3)


def test_gradients_have_the_same_bits_on_any_ranks(run_ranks, device):
    def work(world):
        torch.manual_seed(0)
        x, weights, grad = torch.randn(12, 300).bfloat16(), torch.rand(12, 4), torch.randn(12, 300).bfloat16()
        ids = torch.randint(reference.EXPERTS, (12, 4))
        x, weights, grad, ids = (t.chunk(world.size)[world.rank].to(world.device) for t in (x, weights, grad, ids))
        ex = trips.exchange(world)
        got = ex.dispatch(x.requires_grad_(), ids)
        y = ex.combine(got.rows * got.rows, got.route, weights.requires_grad_())
        return [tensor.cpu() for tensor in (y.detach(), *torch.autograd.grad(y, (x, weights), grad))]

    (alone,) = run_ranks(work, 1)
    for nodes in [3], [2, 2]:
        same([torch.cat(parts) for parts in zip(*run_ranks(work, sum(nodes), nodes=nodes), strict=True)], alone)


def test_h08_a_rank_that_received_nothing_stays_in_the_graph(run_ranks, device):
    def work(world):
        ex = crossdock.Exchange(world.group, num_experts=4)
        x = torch.ones(2, 128, dtype=torch.bfloat16, device=world.device, requires_grad=True)
        got = ex.dispatch(x, torch.tensor([[0, 1], [0, 1]], device=world.device))
        assert got.rows.shape == (8 if world.rank == 0 else 0, 128) and got.rows.grad_fn is not None
        first, second = got.rows.split(got.counts.tolist())
        y = ex.combine(torch.cat([first, 2 * second]), got.route)
        y.sum().backward()
        same(y.detach(), torch.full_like(x, 3))
        same(x.grad, torch.full_like(x, 3))

    run_ranks(work, 2)


def test_the_gradient_of_a_tail_is_zero(run_ranks, device):
    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device, tracked=False)
        for layout in "expert", "rank":
            got = ex.dispatch(given.x, given.ids, layout=layout, capacity=40)
            ex.dispatch(torch.full((20, 10), torch.nan, device=world.device), given.ids[:1].abs().expand(20, -1))
            rows = torch.ones_like(got.rows, requires_grad=True)
            ex.combine(rows, got.route).sum().backward()
            used = int(got.counts.sum() if layout == "expert" else (got.ids >= 0).any(1).sum())
            same(rows.grad, (torch.arange(40) < used).float().unsqueeze(1).expand(-1, 10))

    run_ranks(work, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_recompute(run_ranks, device, reentrant):
    def work(world):
        ex = trips.exchange(world)
        for (way, power), wait in itertools.product(trips.WAYS.items(), [False, True]):
            trip = functools.partial(trips.round_trip, ex, way=way, wait=wait)
            trips.check(world, ex, functools.partial(checkpoint, trip, use_reentrant=reentrant), power=power)

        def lopsided(x, ids):
            got = ex.dispatch(x, ids)
            # Only rank 0 saves anything of its own.
            return ex.combine(got.rows * torch.ones_like(got.rows) if world.rank == 0 else got.rows, got.route)

        given = reference.batch(world.rank, device=world.device)
        checkpoint(lopsided, given.x, given.ids, use_reentrant=reentrant).backward(given.grad)
        same(given.x.grad, given.grad * (given.ids >= 0).sum(1, keepdim=True))

    run_ranks(work, 3, nodes=[2, 1])


def test_grad_modes_and_autocast(run_ranks, device):
    def work(world):
        with torch.inference_mode():
            ex = trips.exchange(world)
        wanted = reference.expected(world, ex.local_experts)["y"]
        given = reference.batch(world.rank, device=world.device)
        for mode, wait in itertools.product([torch.no_grad, torch.inference_mode], [False, True]):
            with mode():
                y = trips.round_trip(ex, given.x, given.ids, given.weights, given.bias, given.gains, wait=wait)
            assert not y.requires_grad
            same(y, wanted)
        with torch.autocast(world.device.type, torch.bfloat16):
            trips.check(world, ex, functools.partial(trips.round_trip, ex))

        pending = ex.dispatch_async(given.x, given.ids)
        with torch.inference_mode():
            assert pending.wait().rows.requires_grad
        assert pending.ready() and pending.wait() is pending.wait()

    run_ranks(work, 2)


def test_ranks_may_wait_in_different_orders(run_ranks, device):
    def work(world):
        ex = trips.exchange(world)
        batches = [reference.batch(world.rank, seed, device=world.device) for seed in range(3)]

        def wait_for_all(calls):
            for pending in calls[:: -1 if world.rank else 1]:
                pending.wait()
            return [pending.wait() for pending in calls]

        got = wait_for_all([ex.dispatch_async(given.x, given.ids) for given in batches])
        sums = wait_for_all([ex.combine_async(each.rows, each.route) for each in got])
        torch.autograd.backward(sums, [given.grad for given in batches])
        for given in batches:
            same(given.x.grad, given.grad * (given.ids >= 0).sum(1, keepdim=True))

    run_ranks(work, 2)


def test_ranks_may_use_different_outputs_of_a_dispatch(run_ranks, device):
    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device)
        got = ex.dispatch(given.x, given.ids, weights=given.weights)
        (got.rows if world.rank == 0 else got.weights).sum().backward()
        on_first = (given.ids >= 0) & (given.ids < 4)
        same(given.x.grad, on_first.sum(1, keepdim=True).float().expand_as(given.x))
        same(given.weights.grad, (given.ids >= 4).float())

    run_ranks(work, 2)


def test_ranks_that_differ_in_gradients_all_get_an_error(run_ranks):
    """On the CPU only: a GPU defers these errors."""

    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device)

        def odd(tensor):
            return tensor.detach() if world.rank == 1 else tensor

        def fails(message):
            return pytest.raises(crossdock.MismatchError, match=message)

        with fails(r"rank 1 requires grad for no input, but rank 0 requires grad for the rows \(x\) alone"):
            ex.dispatch(odd(given.x), given.ids)
        with fails("rank 1 requires grad for no input"), torch.set_grad_enabled(world.rank != 1):
            ex.dispatch_async(given.x, given.ids).wait()
        got = ex.dispatch(given.x, given.ids)
        with fails("rank 1 requires grad for the weights alone"):
            ex.combine(odd(got.rows), got.route, given.weights)

        # Nothing but their numbers tells these two backward passes apart.
        first, second = ex.combine(got.rows, got.route), ex.combine(2 * got.rows, got.route)
        with fails("rank 1 is in the backward pass of call 6, but rank 0 is in the backward pass of call 5"):
            (second if world.rank == 1 else first).sum().backward()

        y = ex.combine(got.rows, got.route)
        with fails("rank 1"):
            ex.dispatch(given.x, given.ids) if world.rank == 1 else y.sum().backward()
        trips.check(world, ex, functools.partial(trips.round_trip, ex))

    run_ranks(work, 3)


def test_h32_routes_and_memory_are_freed_without_the_collector(run_ranks, device):
    def work(world):
        ex, given = trips.exchange(world), reference.batch(world.rank, device=world.device)
        gc.disable()

        def step(index):
            if index % 2:
                got = ex.dispatch_async(given.x, given.ids, weights=given.weights).wait()
            else:
                got = ex.dispatch(given.x, given.ids, weights=given.weights)
            if index % 3 > 0:
                y = ex.combine(got.rows, got.route, use_dispatched_weights=True)
            if index % 3 > 1:
                y.backward(given.grad)

        for index in range(2000):
            step(index)
            if index == 100:
                committed, objects = ex.statistics().heap.committed, len(gc.get_objects())
        ex.barrier()
        after = ex.statistics()
        assert (after.live_routes, after.heap.leased, after.heap.committed) == (0, 0, committed)
        assert len(gc.get_objects()) < objects + 100

    run_ranks(work, 2, timeout=600)
