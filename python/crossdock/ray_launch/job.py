"""Starts a job's ranks on the workers, and follows them to their end."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from crossdock.ray_launch import variables
from crossdock.ray_launch.agent import OUTPUT, Agent, News
from crossdock.ray_launch.cluster import Worker, place, wait_for_workers
from crossdock.ray_launch.options import Options
from crossdock.ray_launch.result import FAIL, UNAVAILABLE, LaunchError, Rank, Verdict, count, judge

_KEPT_LOG_BYTES = 64 << 10
#: How long workers get to confirm that their ranks have been stopped.
_STOP_SECONDS = 20


@dataclass
class _Node:
    worker: Worker
    agent: Any
    ranks: list[Rank]
    #: Our clock less the worker's: the smallest difference seen, which had the least delay in it.
    offset: float = math.inf
    heard: float = 0


class Job:
    """The constructor finds and checks the workers, and raises LaunchError if they will not do. It starts no rank."""

    def __init__(self, options: Options, deadline: float, say: Callable[[str], None]) -> None:
        self._options, self._deadline, self._say = options, deadline, say
        self._cut_short: LaunchError | None = None
        workers = wait_for_workers(options.nodes, options.resource, deadline, say)
        if len(workers) > options.nodes:
            raise LaunchError(
                FAIL,
                f"expected {count(options.nodes, 'worker')}, but {len(workers)} joined: {_listed(workers)}; "
                "correct the count, or choose the workers with --resource",
            )
        per_node = options.ranks_per_node or _ranks_for(workers)
        self._ranks = [Rank(rank, str(workers[rank // per_node])) for rank in range(len(workers) * per_node)]
        # Holding a worker's GPUs makes them visible to its ranks, and keeps other jobs off them.
        self._nodes = [
            _Node(worker, place(Agent, worker, num_cpus=0, num_gpus=worker.gpus), self._ranks[start : start + per_node])
            for start, worker in zip(range(0, len(self._ranks), per_node), workers, strict=True)
        ]

        here = os.getcwd()
        self._folder = here if all(self._ask(self._nodes, "has_folder", here)) else None
        found = self._ask(self._nodes, "finds", options.command[0], options.variables, self._folder)
        if lacking := [worker for worker, has in zip(workers, found, strict=True) if not has]:
            raise LaunchError(
                UNAVAILABLE, f"no program {options.command[0]!r} on {_listed(lacking)}; install it, or give its path"
            )
        [ports] = self._ask(self._nodes[:1], "free_ports", workers[0].ip)
        self._variables = variables.of_ranks(len(workers), per_node, workers[0].ip, ports, options.variables)
        say(f"starting {count(per_node, 'rank')} on each of {_listed(workers)}")

    def _ask(self, nodes: Sequence[_Node], method: str, *arguments: object) -> list[Any]:
        calls = [getattr(node.agent, method).remote(*arguments) for node in nodes]
        # Workers that joined at the last moment still need time to start an actor.
        patience = max(self._deadline - time.monotonic(), self._options.join_timeout / 4)
        _, late = ray.wait(calls, num_returns=len(calls), timeout=patience)
        answers = []
        for node, call in zip(nodes, calls, strict=True):
            if call in late:
                cause = "another job may hold its GPUs" if node.worker.gpus else "it may be overloaded"
                raise LaunchError(FAIL, f"{node.worker} did not start an actor within --join-timeout; {cause}")
            try:
                answers.append(ray.get(call))
            except RayError as error:
                remedy = "it needs the same version of crossdock as this machine"
                raise LaunchError(FAIL, f"the actor on {node.worker} failed; {remedy}. Ray says: {error}") from error
        return answers

    def interrupt(self, cause: LaunchError) -> None:
        """Makes `run` stop all ranks. A signal handler may call it."""
        self._cut_short = self._cut_short or cause

    def run(self, write_output: Callable[[bytes], None]) -> Verdict:
        """`write_output` gets rank 0's standard output as it comes."""
        options = self._options
        calls: dict[Any, _Node] = {}
        for node, ranks in zip(self._nodes, self._variables, strict=True):
            node.heard = time.monotonic()
            calls[node.agent.start.remote(options.command, ranks, self._folder)] = node
        time_limit = time.monotonic() + options.time_limit
        stop_at = math.inf

        while calls and (now := time.monotonic()) < stop_at + _STOP_SECONDS:
            if now > time_limit:
                self.interrupt(LaunchError(FAIL, f"the --time-limit of {options.time_limit:g} s passed"))
            if self._cut_short:
                stop_at = min(stop_at, now)
            elif any(rank.ended is not None and rank.status != 0 for rank in self._ranks):
                stop_at = min(stop_at, now + options.grace)
            for call in ray.wait(list(calls), timeout=0.1)[0]:
                node = calls.pop(call)
                try:
                    news = ray.get(call)
                except RayError as error:
                    self._lose(node, f"Ray says: {error}")
                    continue
                if news is not None:
                    self._record(node, news, write_output)
                if news is None or not news.finished:
                    calls[node.agent.poll.remote(now >= stop_at)] = node

        for node in calls.values():
            self._lose(node, f"the worker did not answer for {time.monotonic() - node.heard:.0f} s")
        for node in self._nodes:
            ray.kill(node.agent)
        return judge(self._ranks, len(self._nodes), self._cut_short)

    def _record(self, node: _Node, news: News, write_output: Callable[[bytes], None]) -> None:
        node.heard = time.monotonic()
        node.offset = min(node.offset, node.heard - news.now)
        for number, kind, data in news.text:
            if kind == OUTPUT:
                write_output(data)
            else:
                self._ranks[number].log = (self._ranks[number].log + data)[-_KEPT_LOG_BYTES:]
            if self._options.log_dir is not None:
                with open(self._options.log_dir / f"rank-{number}.log", "ab") as log:
                    log.write(data)
        for number, status, stopped, ended in news.endings:
            rank = self._ranks[number]
            rank.status, rank.stopped, rank.ended = status, stopped, ended + node.offset

    def _lose(self, node: _Node, cause: str) -> None:
        # Ray notices a loss long after the other ranks do. Dating it back keeps it ahead of their failures.
        for rank in node.ranks:
            if rank.ended is None:
                rank.ended = node.heard
                rank.log += f"\n{cause}".encode()


def _listed(workers: Sequence[Worker]) -> str:
    return ", ".join(map(str, workers))


def _ranks_for(workers: Sequence[Worker]) -> int:
    if len({worker.gpus for worker in workers}) > 1:
        counts = ", ".join(f"{worker} has {worker.gpus}" for worker in workers)
        raise LaunchError(FAIL, f"the workers' GPUs differ: {counts}; if that is meant, give --ranks-per-node")
    return max(workers[0].gpus, 1)
