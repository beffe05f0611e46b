"""What a run trains, from its flags and variables."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass, replace

import torch

from crossdock._native import Job
from crossdock.errors import InvalidArgumentError

LAYERS = 2
SEQUENCES = 2
LEARNING_RATE = 1e-3
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Shape:
    hidden: int
    experts: int
    topk: int
    expert_width: int
    vocabulary: int
    sequence: int


_FULL = Shape(hidden=2048, experts=128, topk=8, expert_width=768, vocabulary=8192, sequence=256)
_TINY = Shape(hidden=64, experts=12, topk=2, expert_width=32, vocabulary=256, sequence=32)


@dataclass(frozen=True)
class Plan:
    backend: str
    dispatcher: str
    #: Only for Megatron's flex dispatcher.
    flex_backend: str | None
    steps: int
    device: str
    dtype: str
    deterministic: bool
    shape: Shape
    ep: int
    seed: int
    required_provider: str | None

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    @property
    def dispatcher_name(self) -> str:
        """As `crossdock layout` spells it."""
        return f"{self.dispatcher} {self.flex_backend}" if self.flex_backend else self.dispatcher

    @property
    def least_bytes(self) -> int:
        """A rank's experts, embedding and head, with their gradients and AdamW's two moments."""
        shape = self.shape
        experts = LAYERS * shape.experts // self.ep * 3 * shape.expert_width
        return 4 * (experts + 2 * shape.vocabulary) * shape.hidden * self.torch_dtype.itemsize


def make_plan(flags: argparse.Namespace, job: Job) -> Plan:
    """Records every value among the job's settings. Raises InvalidArgumentError."""
    if flags.mistake:
        raise InvalidArgumentError(flags.mistake)
    backend = job.choice("backend", flags.backend, "builtin", ["builtin", "megatron"])
    dispatcher = job.choice("dispatcher", flags.dispatcher, "flex", ["flex", "alltoall"], "MOE_DISPATCHER")
    flex_backend = None
    if (backend, dispatcher) == ("megatron", "flex"):
        flex_backend = job.choice("flex_backend", flags.flex_backend, "deepep", ["deepep", "hybridep", "deepepv2"])
    elif flags.flex_backend is not None:
        raise InvalidArgumentError("--flex-backend needs --backend megatron and --dispatcher flex; give those too")

    for switch in ("tiny", "deterministic"):
        given = getattr(flags, switch)
        job.record(switch, str(given).lower(), f"--{switch}" if given else "default")
    if flags.require_provider is not None:
        if not flags.require_provider.strip():
            raise InvalidArgumentError("--require-provider is empty; name one, such as efa, verbs or tcp")
        job.record("require_provider", flags.require_provider, "--require-provider")

    ep = job.integer("ep", flags.ep, job.ranks, 1, job.ranks)
    if job.ranks % ep:
        raise InvalidArgumentError(
            f"--ep is {ep}, which does not divide the {job.ranks} ranks; give a number that does"
        )
    return Plan(
        backend=backend,
        dispatcher=dispatcher,
        flex_backend=flex_backend,
        # One step could not show that the loss falls.
        steps=job.integer("steps", flags.steps, 3, 2, 1_000_000),
        device=job.choice("device", flags.device, "cuda" if torch.cuda.is_available() else "cpu", ["cpu", "cuda"]),
        dtype=job.choice("dtype", flags.dtype, "fp32", list(_DTYPES)),
        deterministic=flags.deterministic,
        shape=_read_shape(flags, job, ep),
        ep=ep,
        seed=job.integer("seed", flags.seed, 4242, 0, 2**31 - 1),
        required_provider=flags.require_provider,
    )


def _read_shape(flags: argparse.Namespace, job: Job, ep: int) -> Shape:
    base = _TINY if flags.tiny else _FULL

    def size(name: str, default: int, most: int) -> int:
        # --tiny is a flag, and so beats the variables.
        return job.integer(name, getattr(flags, name), default, 1, most, None if flags.tiny else f"EP_{name.upper()}")

    hidden = size("hidden", base.hidden, 1 << 20)
    experts = size("experts", math.ceil(base.experts / ep) * ep, 65536)
    if experts % ep:
        raise InvalidArgumentError(
            f"{experts} experts do not divide among {ep} ranks; give --experts {math.ceil(experts / ep) * ep}"
        )
    return replace(base, hidden=hidden, experts=experts, topk=size("topk", min(base.topk, experts), min(experts, 1024)))
