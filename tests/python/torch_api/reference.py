"""Inputs, and what must come of them, in plain PyTorch on one process.

Values are small multiples of powers of two, so every sum and gradient is exact in BF16 and is compared bit for bit.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

EXPERTS, TOPK, HIDDEN = 7, 3, 10


@dataclass
class Batch:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    bias: torch.Tensor
    #: Per global expert: what it multiplies its rows by.
    gains: torch.Tensor
    #: The gradient of the result.
    grad: torch.Tensor

    def leaves(self):
        return {"x": self.x, "weights": self.weights, "bias": self.bias, "gains": self.gains}


def batch(rank, seed=0, *, device="cpu", dtype=torch.float32, tracked=True):
    """Token counts differ between ranks, and rank 2 has none. Ids repeat within a token, and some are -1."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    tokens = (5 + seed % 3, 3, 0, 8)[rank]

    def draw(low, high, cols):
        return torch.randint(low, high + 1, (tokens, cols), generator=generator).to(device)

    made = Batch(
        x=draw(-2, 2, HIDDEN).to(dtype),
        ids=draw(-1, EXPERTS - 1, TOPK),
        weights=draw(1, 2, TOPK) / 2,
        bias=draw(-2, 2, HIDDEN).to(dtype),
        gains=1.0 + torch.arange(EXPERTS, device=device) % 4,
        grad=draw(-2, 2, HIDDEN).to(dtype),
    )
    for leaf in made.leaves().values():
        leaf.requires_grad_(tracked)
    return made


def layer(given, power=1):
    """Each token's bias, plus its experts' outputs times their weights to `power`."""
    factors = torch.where(given.ids >= 0, given.gains[given.ids] * given.weights**power, 0)
    return (given.bias.float() + given.x.float() * factors.sum(1, keepdim=True)).to(given.x.dtype)


def expected(world, local_experts, seed=0, dtype=torch.float32, power=1):
    """This rank's result and gradients. Its experts' gradients come from all ranks' tokens."""
    batches = [batch(rank, seed, dtype=dtype) for rank in range(world.size)]
    results = [layer(given, power) for given in batches]
    torch.autograd.backward(results, [given.grad for given in batches])
    wanted = {name: leaf.grad for name, leaf in batches[world.rank].leaves().items()}
    wanted["gains"] = torch.zeros(EXPERTS)
    wanted["gains"][list(local_experts)] = sum(given.gains.grad for given in batches)[list(local_experts)]
    return {"y": results[world.rank].detach(), **wanted}


def selections(world, local_experts, seed=0):
    """Per local expert: the (batch, token, slot) of each of its rows, in order."""
    batches = [batch(rank, seed, tracked=False) for rank in range(world.size)]
    return [
        [(given, token, slot) for given in batches for token, slot in (given.ids == expert).nonzero().tolist()]
        for expert in local_experts
    ]


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)


def moe(state, x, top_k, *, score="softmax", normalize=True, scale=1.0, groups=1, top_groups=1, **losses):
    """`crossdock.nn.MoE` from its full state dict, a token at a time. Returns the result and the auxiliary loss."""

    def swiglu(row, gate_up, down):
        half = len(gate_up) // 2
        return down @ (F.silu(gate_up[:half] @ row) * (gate_up[half:] @ row))

    logits = x @ state["router.weight"].T
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    experts = scores.shape[1]
    size = experts // groups
    results, load = [x[:0]], torch.zeros(experts)
    for row, row_scores in zip(x, scores, strict=True):
        merits = (row_scores + state.get("router.selection_bias", 0)).tolist()
        by_merit = sorted(range(groups), key=lambda g: -sum(sorted(merits[g * size : (g + 1) * size])[-2:]))
        allowed = [expert for expert in range(experts) if expert // size in by_merit[:top_groups]]
        chosen = sorted(allowed, key=lambda expert: -merits[expert])[:top_k]
        load[chosen] += 1
        weights = scale * row_scores[chosen] / (row_scores[chosen].sum() if normalize else 1)
        y = swiglu(row, state["shared.gate_up"], state["shared.down"]) if "shared.down" in state else 0
        for expert, weight in zip(chosen, weights, strict=True):
            y = y + weight * swiglu(row, state["experts.gate_up"][expert], state["experts.down"][expert])
        results.append(y[None])
    if len(x) == 0:
        return x.clone(), torch.zeros(())
    balance = experts * (load / load.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    z = logits.exp().sum(1).log().square().mean()
    return torch.cat(results), losses.get("balance_loss", 0.01) * balance + losses.get("z_loss", 0) * z
