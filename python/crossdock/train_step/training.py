"""The training loop. Every rank has the same sequences, so on a healthy job all compute the same."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from crossdock.train_step.plan import LEARNING_RATE, SEQUENCES, Plan
from crossdock.train_step.ranks import gather
from crossdock.train_step.steps import Reading, Step
from crossdock.train_step.trainee import Trainee


def train(trainee: Trainee, plan: Plan, device: torch.device) -> Iterator[Step]:
    """Collective. Every rank gets the same steps."""
    generator = torch.Generator().manual_seed(plan.seed)
    batch = torch.randint(plan.shape.vocabulary, (SEQUENCES, plan.shape.sequence + 1), generator=generator)
    # Neighbours hold the sequences in different orders, so that a row which returns to the wrong one shows.
    turn = dist.get_rank() % SEQUENCES
    batch = batch.roll(turn, 0).to(device)
    replicated, experts = trainee.parameters(experts=False), trainee.parameters(experts=True)
    broadcast_weights(trainee)
    optimizer = torch.optim.AdamW(trainee.model.parameters(), lr=LEARNING_RATE)

    for number in range(1, plan.steps + 1):
        checksums = _checksums(replicated), _checksums(experts)
        start = time.perf_counter()
        losses = F.cross_entropy(
            trainee.predict(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten(), reduction="none"
        )
        torch.autograd.backward(losses.mean())
        norms = _gradient_norm(replicated.values()), _gradient_norm(experts.values())
        average_gradients(trainee)
        optimizer.step()
        optimizer.zero_grad()
        in_order = losses.detach().view(SEQUENCES, -1).roll(-turn, 0).flatten().tolist()
        readings = gather(Reading(in_order, *norms, *checksums, time.perf_counter() - start))
        yield Step(number, readings)


def broadcast_weights(trainee: Trainee) -> None:
    for parameter in trainee.parameters(experts=False).values():
        dist.broadcast(parameter.detach(), 0)
    for parameter in trainee.parameters(experts=True).values():
        dist.broadcast(parameter.detach(), group=trainee.copy_group, group_src=0)


def average_gradients(trainee: Trainee) -> None:
    """An expert's gradient already is a sum over its dispatch group, so only its copies are added."""
    for experts, group in ((False, None), (True, trainee.copy_group)):
        gradients = [_gradient(parameter) for parameter in trainee.parameters(experts=experts).values()]
        if dist.get_world_size(group) > 1:
            totals = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(totals, group=group)
            for gradient, total in zip(gradients, torch.split(totals, [g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))
        for gradient in gradients:
            gradient /= dist.get_world_size()


def _gradient(parameter: nn.Parameter) -> Tensor:
    """An expert that no token chose may have none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _gradient_norm(parameters: Iterable[nn.Parameter]) -> float:
    norms = [torch.linalg.vector_norm(_gradient(parameter), dtype=torch.float32) for parameter in parameters]
    return float(torch.linalg.vector_norm(torch.stack(norms).double()))


def _checksums(parameters: dict[str, nn.Parameter]) -> dict[str, int]:
    """Sums of the values' bits: exact in any order, and taken where the values lie."""
    as_bits = {2: torch.int16, 4: torch.int32}
    sums = [value.detach().view(as_bits[value.itemsize]).sum() for value in parameters.values()]
    return dict(zip(parameters, torch.stack(sums).tolist(), strict=True))
