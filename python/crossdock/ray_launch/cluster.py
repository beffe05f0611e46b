"""Finds the workers of a Ray cluster, and puts actors on them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from crossdock.ray_launch.result import FAIL, UNAVAILABLE, LaunchError, count


@dataclass(frozen=True, order=True)
class Worker:
    ip: str
    name: str
    node_id: str
    gpus: int

    def __str__(self) -> str:
        return self.ip if self.name == self.ip else f"{self.name} ({self.ip})"


def connect(address: str, **options: Any) -> None:
    """Joins a running cluster as a driver. `options` are those of `ray.init`."""
    try:
        if address == "local":
            raise ValueError("that would start a new cluster")
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise LaunchError(UNAVAILABLE, f"cannot join the Ray cluster at {address}: {error}") from error


def workers_among(nodes: Sequence[Mapping[str, Any]], resource: str | None) -> tuple[list[Worker], str]:
    """The live ones of `ray.nodes()` that have `resource`, in the order of their ranks, and that resource's name."""
    # Dead nodes count here, so that a head with CPUs does not stand in for GPU workers that have failed.
    resource = resource or ("GPU" if any(node["Resources"].get("GPU") for node in nodes) else "CPU")
    workers = [
        Worker(node["NodeManagerAddress"], _name_of(node), node["NodeID"], int(node["Resources"].get("GPU", 0)))
        for node in nodes
        if node["Alive"] and node["Resources"].get(resource)
    ]
    return sorted(workers), resource


def _name_of(node: Mapping[str, Any]) -> str:
    """A node's name is its address, unless it was given one."""
    return str(node["NodeManagerHostname"] if node["NodeName"] == node["NodeManagerAddress"] else node["NodeName"])


def wait_for_workers(expected: int, resource: str | None, deadline: float, say: Callable[[str], None]) -> list[Worker]:
    """Returns at least `expected` workers, or fails at `deadline` on the monotonic clock."""
    announced = None
    while True:
        workers, marker = workers_among(ray.nodes(), resource)  # type: ignore[no-untyped-call]
        if len(workers) >= expected:
            return workers
        state = f"{len(workers)} of {count(expected, 'worker')} joined (live nodes with the resource {marker})"
        if time.monotonic() >= deadline:
            listed = f": {', '.join(map(str, workers))}" if workers else ""
            raise LaunchError(FAIL, f"only {state}{listed}; look for pending or failed workers, or correct the count")
        if state != announced:
            say(f"waiting: {state}")
            announced = state
        time.sleep(0.2)


def place(actor: type, worker: Worker, *arguments: object, **resources: float) -> Any:
    """Starts an `actor` on that worker and no other."""
    strategy = NodeAffinitySchedulingStrategy(worker.node_id, soft=False)
    remote: Any = ray.remote(actor)
    return remote.options(scheduling_strategy=strategy, **resources).remote(*arguments)
