"""The job's processes. Their messages to each other go over Gloo, so that they arrive whatever state a GPU is in."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Hashable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from crossdock._native import Job
from crossdock.errors import Error, InvalidArgumentError

T = TypeVar("T")


@contextlib.contextmanager
def joined(job: Job, device: str) -> Iterator[None]:
    """Within it, the default process group holds the job. One that exists already is used, and kept."""
    if dist.is_initialized():
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if job.ranks > 1 and missing:
        raise InvalidArgumentError(f"rank {job.rank} lacks {' and '.join(missing)}; start the gate with torchrun")
    store = dist.HashStore() if job.ranks == 1 else None  # type: ignore[attr-defined]
    timeout = timedelta(seconds=job.timeout)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.ranks, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


def gather(mine: T) -> list[T]:
    """Collective. Every rank's value, which travels by pickle."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, mine)
    return values


def meet() -> None:
    dist.all_reduce(torch.zeros(1))


def fail_together(mine: Error | None) -> None:
    """Collective. If any rank has an error, all raise the first."""
    errors = gather(mine and (type(mine), str(mine)))
    if faulty := [(rank, error) for rank, error in enumerate(errors) if error]:
        rank, (kind, message) = faulty[0]
        everywhere = errors.count(errors[rank]) == len(errors)
        raise kind(message if everywhere else f"rank {rank}: {message}", [rank for rank, _ in faulty])


def gather_places() -> tuple[list[int], list[int]]:
    """Collective. Each rank's machine, and its node: CROSSDOCK_NODE splits a machine into several."""
    machine = socket.gethostname(), os.stat("/proc/self/ns/net").st_ino
    places = gather((machine, os.environ.get("CROSSDOCK_NODE", "").strip()))
    return numbered(machine for machine, _ in places), numbered(places)


def numbered(names: Iterable[Hashable]) -> list[int]:
    """Equal names get equal numbers, from 0 in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]
