"""Dispatch and combine in plain torch, on one process that knows every rank's batch."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch


def same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(as_bytes(actual), as_bytes(expected))


def as_bytes(tensor):
    flat = tensor.detach().cpu().reshape(-1)
    return torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8)


@dataclass
class Batch:
    """Lists have an entry per rank."""

    x: list
    ids: list
    weights: list
    owner: list

    @staticmethod
    def random(tokens, experts=6, topk=3, hidden=40, dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        ranks = len(tokens)
        return Batch(
            [torch.randn(count, hidden, generator=generator).to(dtype) for count in tokens],
            [torch.randint(-1, experts, (count, topk), generator=generator) for count in tokens],
            [torch.rand(count, topk, generator=generator) for count in tokens],
            [rank for rank in range(ranks) for _ in range(experts // ranks + (rank < experts % ranks))],
        )

    def of(self, world):
        return tuple(field[world.rank].to(world.device) for field in (self.x, self.ids, self.weights))

    def local_experts(self, rank):
        return [expert for expert, owner in enumerate(self.owner) if owner == rank]

    def selections(self, expert):
        """(source, token, slot), in the order of the expert layout."""
        return [(source, *at) for source, ids in enumerate(self.ids) for at in (ids == expert).nonzero().tolist()]

    def received(self, rank):
        """(source, token), in the order of the rank layout."""
        return sorted({at[:2] for expert in self.local_experts(rank) for at in self.selections(expert)})

    def expert_rows(self, rank, alignment=1):
        """The selection in each row, or None in a gap."""
        rows = []
        for expert in self.local_experts(rank):
            rows += self.selections(expert)
            rows += [None] * (-len(rows) % alignment)
        return rows

    def combined(self, rank, weighted=True, biases=(), without=()):
        """The exact sum, with identity experts."""
        x, ids = self.x[rank], self.ids[rank]
        total = torch.zeros(x.shape)
        for bias in biases:
            total += bias.float()
        live = torch.tensor([owner not in without for owner in self.owner] + [False])
        for slot in range(ids.shape[1]):
            term = x.float() * self.weights[rank][:, slot, None] if weighted else x.float()
            total = torch.where(live[ids[:, slot], None], total + term, total)
        return total.to(x.dtype)


def gather(per_rank, places):
    """The rows of `per_rank` at (source, token, ...); zeros for None."""
    first = per_rank[0]
    rows = torch.zeros(len(places), first.shape[1] * first.element_size(), dtype=torch.uint8)
    for row, place in enumerate(places):
        if place is not None:
            rows[row] = as_bytes(per_rank[place[0]][place[1]])
    return rows.view(first.dtype)


def round_trip(engine, world, seed=0):
    """Checks that `engine`, which has 6 experts, works."""
    batch = Batch.random([5] * engine.size, seed=seed)
    x, ids, weights = (field[engine.rank].to(world.device) for field in (batch.x, batch.ids, batch.weights))
    got = engine.dispatch(x, ids)
    same_bits(engine.combine(got.rows, got.route, weights).rows, batch.combined(engine.rank))


@contextmanager
def settled(engine):
    """On a GPU, a call's error may come only from synchronize(), and stays until that has raised it."""
    try:
        yield
    finally:
        engine.synchronize()
