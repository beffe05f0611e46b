"""Lost and masked ranks, as Python sees them."""

import os
import pickle

import pytest
import torch.distributed as dist

from crossdock import errors
from crossdock.engine import Engine

from .reference import Batch, round_trip, same_bits


@pytest.mark.parametrize("nodes", [[3], [2, 1]], ids=str)
def test_survivors_shrink_and_go_on(run_ranks, device, nodes):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        dist.barrier()
        if world.rank == 1:
            os._exit(0)
        with pytest.raises(errors.RankGoneError) as raised:
            engine.barrier()
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.ranks, error.breaks_exchange, str(error)) == ((1,), True, str(raised.value))
        assert engine.shrink() == [0, 2]
        assert (engine.rank, engine.size, engine.placement.experts_of(0)) == (world.rank // 2, 2, [0, 1, 2])
        round_trip(engine, world)

    run_ranks(work, 3, nodes=nodes, may_die=[1])


def test_a_late_rank_is_named(run_ranks):
    def work(world):
        engine = Engine(world.group, 6)
        engine.timeout = 0.5
        if world.rank == 0:
            with pytest.raises(errors.DeadlineError, match="rank 1 is late"):
                engine.barrier()
        dist.barrier()

    run_ranks(work, 2)


@pytest.mark.parametrize("nodes", [[3], [2, 1]], ids=str)
def test_a_masked_rank_comes_back_with_a_rebuild(run_ranks, device, nodes):
    def work(world):
        engine = Engine(world.group, 6, device=world.device)
        batch = Batch.random([5, 5, 5])
        x, ids, weights = batch.of(world)
        old = engine.dispatch(x, ids)
        if world.rank != 2:
            engine.mask([2])
            got = engine.dispatch(x, ids, masked=True)
            back = engine.combine(got.rows, got.route, weights)
            same_bits(back.rows, batch.combined(world.rank, without=[2]))
            assert engine.masked_ranks == got.masked_ranks == back.masked_ranks == (2,)
        engine.rebuild()
        assert engine.masked_ranks == ()
        with pytest.raises(ValueError, match="another exchange"):
            engine.combine(old.rows, old.route)
        round_trip(engine, world)

    run_ranks(work, 3, nodes=nodes)
