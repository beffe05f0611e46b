"""Every other test relies on the harness to notice a rank's failure."""

import os
import time

import pytest
import torch
import torch.distributed as dist


@pytest.mark.parametrize("ranks", [2, 24])
def test_ranks_share_a_group_and_return_in_order(run_ranks, ranks):
    def work(world, offset):
        total = torch.tensor(world.rank)
        dist.all_reduce(total)
        return world.rank + offset, total.item(), os.environ["CROSSDOCK_NODE"]

    expected = [(rank + 10, sum(range(ranks)), str(min(rank, 1))) for rank in range(ranks)]
    assert run_ranks(work, ranks, 10, nodes=[1, ranks - 1]) == expected


def test_a_failure_a_death_and_a_hang_are_each_reported(run_ranks):
    def work(world):
        dist.barrier()
        assert world.rank != 0, "the first"
        if world.rank == 1:
            os._exit(7)
        time.sleep(100)

    report = r"(?s)rank 0 failed.*the first.*rank 1 died.*exit code 7.*rank 2 was still running.*in work"
    with pytest.raises(pytest.fail.Exception, match=report):
        run_ranks(work, 3)
