"""From an exchange's statistics to a better placement, and through the placement file."""

import json

import pytest
import torch

import crossdock

EXPERTS = 10


def test_balancing_by_the_statistics_evens_the_ranks_and_keeps_the_bits(run_ranks):
    def rank(world):
        generator = torch.Generator().manual_seed(world.rank)
        x = torch.randn(200 + world.rank, 24, generator=generator).bfloat16()
        ids = torch.multinomial(1 / torch.arange(1.0, EXPERTS + 1).expand(len(x), -1), 3, generator=generator)
        weights = torch.rand(ids.shape, generator=generator)
        ex = crossdock.Exchange(world.group, EXPERTS)

        def step():
            got = ex.dispatch(x, ids)
            gains = torch.tensor(ex.local_experts).add(1).div(7).repeat_interleave(got.counts)
            return len(got.rows), ex.combine((got.rows * gains[:, None]).bfloat16(), got.route, weights)

        rows_before, before = step()
        loads = crossdock.gather_loads(ex)
        results = []
        for limit in (None, EXPERTS):
            balanced = crossdock.balance(loads, ex.size, max_experts_per_rank=limit)
            ex.placement = balanced.placement
            rows, after = step()
            assert torch.equal(after.view(torch.int16), before.view(torch.int16))
            assert rows == balanced.rank_loads[ex.rank]
            results.append(balanced)
        return ids, loads, rows_before, results

    ids, loads, rows_before, results = zip(*run_ranks(rank, 3, nodes=[2, 1]), strict=True)
    assert list(loads) == [torch.cat(ids).flatten().bincount().tolist()] * 3
    assert results[0] == results[1] == results[2]
    equal, free = results[0]
    assert [len(equal.placement.experts_of(rank)) for rank in range(3)] == [4, 3, 3]
    assert free.max_load <= equal.max_load == equal.lower_bound < 0.7 * max(rows_before)


def test_loads_are_not_gathered_over_a_group_that_the_exchange_has_left(run_ranks):
    def rank(world):
        ex = crossdock.Exchange(world.group, EXPERTS)
        torch.distributed.barrier(world.group)
        if world.rank == 1:
            ex.close()
            return
        ex.shrink([0])
        with pytest.raises(crossdock.InvalidArgumentError, match="shrunk to 1 of its group's 2"):
            crossdock.gather_loads(ex)

    run_ranks(rank, 2)


def test_placements_are_saved_as_documented_and_loaded_by_layer(tmp_path):
    path = tmp_path / "placement.json"
    first = crossdock.balance(torch.tensor([8, 7, 2, 1]), 2).placement
    crossdock.save_placement(path, first)
    assert json.loads(path.read_text()) == {
        "format_version": 1,
        "experts": 4,
        "ranks": 2,
        "placements": [{"layer": None, "rank_of_expert": [0, 1, 1, 0]}],
    }
    assert crossdock.load_placement(path) == crossdock.load_placement(str(path), layer=3) == first

    second = crossdock.Placement.blocks(4, 2)
    crossdock.save_placement(path, {0: first, "Model.Layers.1": second})
    assert crossdock.load_placement(path, "0") == first
    assert crossdock.load_placement(path, "Model.Layers.1") == second


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: crossdock.balance([1.5, 2], 2), "an element of expert_loads is 1.5"),
        (lambda path: crossdock.balance({0: 4, 1: 2}, 2), "expert_loads is of type dict"),
        (lambda path: crossdock.balance([1, -1], 2), "expert_loads has -1 for expert 1"),
        (lambda path: crossdock.balance([1, 2], None), "ranks is None"),
        (lambda path: crossdock.balance([1, 2, 3], 2, max_experts_per_rank=1), "max_experts_per_rank is 1"),
        (lambda path: crossdock.load_placement(path), "cannot read"),
        (lambda path: crossdock.load_placement(path, 1.5), "layer is 1.5"),
        (lambda path: crossdock.save_placement(path, [0, 1]), "give a Placement"),
        (lambda path: crossdock.save_placement(f"{path}\0x", crossdock.Placement.blocks(2, 2)), "null byte"),
        (
            lambda path: crossdock.save_placement(path, {n: crossdock.Placement.blocks(4, n) for n in (1, 2)}),
            'layer "2" has 4 experts on 2 ranks',
        ),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, call, message):
    with pytest.raises(crossdock.InvalidArgumentError, match=message):
        call(tmp_path / "placement.json")
    assert not list(tmp_path.iterdir())
