"""`reference.layer` done with an exchange, in each way that weights can travel. It reads nothing on the host."""

import torch

import crossdock

from . import reference

#: Per way: the power to which it raises the weights.
WAYS = {"combine": 1, "dispatched": 1, "applied": 1, "both": 2, "rank": 1, "along": 1}


def exchange(world, **options):
    return crossdock.Exchange(world.group, num_experts=reference.EXPERTS, **options)


def _experts(got, gains):
    """Gaps and tails become NaN, which must reach no result and no gradient."""
    index = torch.arange(got.rows.shape[0], device=gains.device).unsqueeze(1)
    starts = got.route.expert_starts
    inside = (index >= starts) & (index < starts + got.counts)
    used = inside.any(1, keepdim=True)
    outputs = torch.where(used, got.rows.float(), 0) * (inside * gains).sum(1, keepdim=True)
    if got.weights is not None:
        return outputs + torch.where(used, 0, torch.nan), outputs * got.weights.unsqueeze(1)
    return outputs + torch.where(used, 0, torch.nan), None


def round_trip(ex, x, ids, weights, bias, gains, way="combine", wait=False, **options):
    def call(name, *args, **kwargs):
        if wait:
            return getattr(ex, name + "_async")(*args, **kwargs).wait()
        return getattr(ex, name)(*args, **kwargs)

    gains = gains[torch.tensor(ex.local_experts, dtype=torch.int64, device=x.device)]
    if way == "rank":
        got = call("dispatch", x, ids, weights=weights, layout="rank", **options)
        chosen = got.ids.unsqueeze(2) == torch.arange(len(gains), device=x.device)
        factors = ((chosen * gains).sum(2) * got.weights).sum(1, keepdim=True)
        rows = torch.where((got.ids >= 0).any(1, keepdim=True), got.rows.float(), 0)
        return call("combine", (rows * factors).to(x.dtype), got.route, biases=[bias])

    if way == "along":
        got = call("dispatch", x, call("dispatch", ids, ids, **options).route, weights=weights)
    else:
        got = call("dispatch", x, ids, weights=None if way == "combine" else weights, **options)
    plain, weighted = _experts(got, gains)
    outputs = (plain if way in ("combine", "dispatched") else weighted).to(x.dtype)
    given = weights if way in ("combine", "both") else None
    return call("combine", outputs, got.route, given, use_dispatched_weights=way == "dispatched", biases=[bias])


def check(world, ex, function, seed=0, dtype=torch.float32, power=1):
    """Runs `function(x, ids, weights, bias, gains)` forward and backward, against the reference."""
    given = reference.batch(world.rank, seed, device=world.device, dtype=dtype)
    y = function(given.x, given.ids, given.weights, given.bias, given.gains)
    y.backward(given.grad)
    got = {"y": y.detach(), **{name: leaf.grad for name, leaf in given.leaves().items()}}
    reference.same(got, reference.expected(world, ex.local_experts, seed, dtype, power))
