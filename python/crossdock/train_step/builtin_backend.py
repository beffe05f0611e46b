"""A model that needs only PyTorch. Both dispatchers start from the same weights."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from crossdock.exchange import Exchange
from crossdock.nn import MoE, Router, SwiGLU
from crossdock.nn._initial import fill
from crossdock.train_step.plan import LAYERS, Plan, Shape
from crossdock.train_step.trainee import Trainee


def build(plan: Plan, device: torch.device, timeout: float) -> Trainee:
    """Collective."""
    shape, ranks = plan.shape, range(dist.get_world_size())
    group = _own_group([ranks[first : first + plan.ep] for first in ranks[:: plan.ep]], timeout)
    copies = _own_group([ranks[first :: plan.ep] for first in range(plan.ep)], timeout)
    exchange = Exchange(group, shape.experts, device=device, timeout=timeout) if plan.dispatcher == "flex" else None

    def make_layer(index: int) -> nn.Module:
        if exchange is None:
            return _AllToAllMoE(group, shape, plan.seed + index)
        return MoE(exchange, shape.hidden, shape.expert_width, shape.topk, seed=plan.seed + index)

    model = _Model(shape, make_layer).to(device, plan.torch_dtype)
    return Trainee(model, model, group, copies, None if exchange is None else lambda: exchange.engine)


def _own_group(groups: list[range], timeout: float) -> dist.ProcessGroup:
    members = [list(ranks) for ranks in groups]
    group = dist.new_subgroups_by_enumeration(members, timedelta(seconds=timeout))[0]
    assert isinstance(group, dist.ProcessGroup)  # Every rank is in one of the groups.
    return group


class _Model(nn.Module):
    def __init__(self, shape: Shape, make_layer: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.hidden)
        # Embeddings much larger than the experts' outputs would hide a fault in those.
        nn.init.normal_(self.words.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(shape.sequence, shape.hidden))
        self.head = nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        self.norm = nn.RMSNorm(shape.hidden, eps=1e-6, elementwise_affine=False)
        self.layers = nn.ModuleList(make_layer(index) for index in range(LAYERS))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions
        for layer in self.layers:
            x = x + layer(self.norm(x))
        logits: Tensor = self.head(self.norm(x))
        return logits


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, received: list[int], sent: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = sent, received, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


_all_to_all: Callable[[Tensor, list[int], list[int], dist.ProcessGroup], Tensor] = _AllToAll.apply


class _AllToAllMoE(nn.Module):
    """`crossdock.nn.MoE`, with sorts and torch.distributed in place of the exchange."""

    def __init__(self, group: dist.ProcessGroup, shape: Shape, seed: int) -> None:
        super().__init__()
        self.group = group
        self.router = Router(shape.hidden, shape.experts, shape.topk, seed=seed)
        local = shape.experts // group.size()
        experts = [SwiGLU(shape.hidden, shape.expert_width, seed=seed) for _ in range(local)]
        for number, expert in enumerate(experts, group.rank() * local):
            fill(expert.gate_up, seed, f"{number} gate_up")
            fill(expert.down, seed, f"{number} down")
        self.experts = nn.ModuleList(experts)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        routing = self.router(tokens)
        ranks, local = self.group.size(), len(self.experts)
        slots = routing.expert_ids.flatten()
        outgoing = torch.bincount(slots, minlength=ranks * local).view(ranks, local)
        incoming = _all_to_all(outgoing, [1] * ranks, [1] * ranks, self.group)
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()

        by_owner = slots.argsort(stable=True)
        rows = _all_to_all(tokens[by_owner // routing.expert_ids.shape[1]], received, sent, self.group)
        expert_of_row = torch.arange(local, device=x.device).repeat(ranks).repeat_interleave(incoming.flatten())
        by_expert = expert_of_row.argsort(stable=True)
        batches = torch.split(rows[by_expert], incoming.sum(0).tolist())
        outputs = torch.cat([expert(batch) for expert, batch in zip(self.experts, batches, strict=True)])
        returned = _all_to_all(outputs[by_expert.argsort()], sent, received, self.group)[by_owner.argsort()]
        weighted: Tensor = returned.view(*routing.weights.shape, -1) * routing.weights.unsqueeze(2)
        return weighted.sum(1).to(x.dtype).view(x.shape)
