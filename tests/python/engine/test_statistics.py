"""The slowest rank, the profile and the trace, from Python."""

import json
import time

import pytest
import torch
import torch.distributed as dist

import crossdock


def test_all_ranks_name_the_slowest_and_the_profile_says_where_they_waited(run_ranks, tmp_path):
    def work(world):
        ex = crossdock.Exchange(world.group, num_experts=2)
        assert (ex.profiling, ex.statistics().slowest_rank) == (True, None)
        with pytest.raises(ValueError, match="profiling"):
            ex.profiling = "no"
        if world.rank == 0:
            dist.barrier()
            time.sleep(0.5)  # It is late by this much, counted from when rank 1's call has begun.
        call = ex.engine.dispatch_async(torch.ones(3 + world.rank, 4), torch.ones(3 + world.rank, 1, dtype=torch.int64))
        if world.rank == 1:
            dist.barrier()
        call.wait()
        ex.profiling = False
        ex.engine.barrier()
        totals = ex.statistics()
        ex.engine.close()
        return totals

    slow, quick = run_ranks(work, 2, env={"CROSSDOCK_TRACE": str(tmp_path)})
    assert slow.slowest_rank == quick.slowest_rank == 0
    assert slow.slowest_lag_seconds == quick.slowest_lag_seconds > 0.1
    assert (quick.profile.calls, slow.profile.rows_from, quick.profile.rows_from) == (1, [0, 0], [3, 4])
    longest = max(quick.profile.phases, key=lambda phase: phase.wait_seconds)
    assert (longest.call, longest.phase) == ("dispatch", "headers")
    assert quick.profile.wait_seconds[0] > 0.1

    (trace,) = tmp_path.glob("*-rank1.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "call"] == ["set-up", "dispatch", "barrier"]
