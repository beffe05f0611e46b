"""Starts Crossdock and the baselines on the same cores and links, and returns their JSON reports."""

from __future__ import annotations

import json
import os
import secrets
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

Report = dict[str, float]

LINK_BITS_PER_SECOND = 1_000_000_000
_LINK = "link0"
_TIME_LIMIT_SECONDS = 900
# Variables that would change a contestant's shape, or make it join some other job.
_FOREIGN = ("CROSSDOCK_", "EP_", "OMPI_", "PMI_", "PMIX_", "SLURM_", "TORCHELASTIC_", "GROUP_", "NNODES", "NUM_NODES")

# Stands in for ssh. A host name of its own keeps Open MPI from sharing memory between the nodes.
_REMOTE_SHELL = """#!/bin/sh
shift
exec ip netns exec "$SECOND_NAMESPACE" unshare --uts sh -c "hostname second-node; $*"
"""


class BenchError(Exception):
    """A contestant could not be measured."""


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    layout: str = "expert"

    def __str__(self) -> str:
        return f"{self.tokens} x {self.hidden}, {self.layout}"


@dataclass(frozen=True)
class Node:
    ranks: int
    address: str = "127.0.0.1"
    namespace: str | None = None

    def inside(self, command: Sequence[str]) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *command] if self.namespace else list(command)


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    interface: str = "lo"
    remote_shell: Path | None = None

    @property
    def ranks(self) -> int:
        return sum(node.ranks for node in self.nodes)


def cores() -> list[int]:
    """One usable CPU of each physical core. Ranks are dealt to them in turn."""
    first_of: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_of.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first_of.values())


def _tool(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed: {result.stderr.strip()}")


def _await_carrier(namespace: str) -> None:
    """The kernel marks a link as running up to a second after it is up, and libfabric ignores it until then."""
    deadline = time.monotonic() + 30
    while b"state UP" not in subprocess.check_output(["ip", "-n", namespace, "link", "show", _LINK]):
        if time.monotonic() > deadline:
            raise BenchError(f"the link in namespace {namespace} did not come up")
        time.sleep(0.05)


@contextmanager
def shaped_cluster(ranks_per_node: int) -> Iterator[Cluster]:
    """Two new network namespaces, joined by a link of LINK_BITS_PER_SECOND each way and by nothing else."""
    names = [f"crossdock-bench-{os.getpid()}-{index}" for index in range(2)]
    nodes = tuple(Node(ranks_per_node, f"10.77.0.{index + 1}", name) for index, name in enumerate(names))
    with ExitStack() as cleanup:
        for name in names:
            _tool("ip", "netns", "add", name)
            cleanup.callback(_tool, "ip", "netns", "delete", name)
        _tool("ip", "-n", names[0], "link", "add", _LINK, "type", "veth", "peer", "name", _LINK, "netns", names[1])
        shaping = ("tbf", "rate", f"{LINK_BITS_PER_SECOND}bit", "burst", "128kb", "latency", "100ms")
        for name, node in zip(names, nodes, strict=True):
            _tool("ip", "-n", name, "address", "add", f"{node.address}/24", "dev", _LINK)
            _tool("ip", "-n", name, "link", "set", "lo", "up")
            _tool("ip", "-n", name, "link", "set", _LINK, "up")
            _tool("tc", "-n", name, "qdisc", "add", "dev", _LINK, "root", *shaping)
        for name in names:
            _await_carrier(name)
        remote_shell = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "remote-shell"
        remote_shell.write_text(_REMOTE_SHELL)
        remote_shell.chmod(0o700)
        yield Cluster(nodes, _LINK, remote_shell)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # Unlike a kill, this lets mpirun take its ranks with it.
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run_together(commands: Sequence[tuple[list[str], dict[str, str]]]) -> Report:
    """Runs each command with its extra variables, and returns the numbers in the JSON that they print."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    if "CROSSDOCK_LIBFABRIC" in os.environ:
        inherited["CROSSDOCK_LIBFABRIC"] = os.environ["CROSSDOCK_LIBFABRIC"]
    with ExitStack() as cleanup:
        output = cleanup.enter_context(tempfile.TemporaryFile())
        errors = cleanup.enter_context(tempfile.TemporaryFile())
        processes = []
        for command, extra in commands:
            processes.append(
                subprocess.Popen(command, env=inherited | extra, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
            )
            cleanup.callback(_stop, processes[-1])

        # Sleeping in the kernel, not polling, leaves the cores to the contestant.
        deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        for process, (command, _) in zip(processes, commands, strict=True):
            descriptor = os.pidfd_open(process.pid)
            cleanup.callback(os.close, descriptor)
            finished, _, _ = select.select([descriptor], [], [], max(0, deadline - time.monotonic()))
            if not finished or process.wait() != 0:
                errors.seek(0)
                outcome = f"exited with {process.returncode}" if finished else "ran out of time"
                raise BenchError(f"{' '.join(command)} {outcome}:\n{errors.read().decode(errors='replace')}")
        output.seek(0)
        return {name: value for name, value in json.load(output).items() if isinstance(value, int | float)}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _workload(shape: Shape, iterations: int) -> list[str]:
    options = {
        "tokens": shape.tokens,
        "hidden": shape.hidden,
        "layout": shape.layout,
        "experts": 128,
        "topk": 8,
        "iterations": iterations,
        "warmup": max(2, iterations // 4),
        "seed": 1,
    }
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def run_crossdock(
    build: Path, cluster: Cluster, shape: Shape, iterations: int, options: Sequence[str], trace: str | None = None
) -> Report:
    program = [str(build / "crossdock"), "bench", "--json", *_workload(shape, iterations), *options]
    port = _free_port()
    job = {
        "WORLD_SIZE": str(cluster.ranks),
        "MASTER_ADDR": cluster.nodes[0].address,
        "MASTER_PORT": str(port),
        "CROSSDOCK_RENDEZVOUS": f"{cluster.nodes[0].address}:{port}",
        "CROSSDOCK_TOKEN": secrets.token_hex(16),
        "CROSSDOCK_IFACE": cluster.interface,
        "CROSSDOCK_THREADS": "1",
        "CROSSDOCK_TIMEOUT": "60",
    }
    if len(cluster.nodes) > 1:
        job["CROSSDOCK_PROVIDER"] = "tcp"
    if trace is not None:
        job["CROSSDOCK_TRACE"] = trace
    cpus = cores()
    commands: list[tuple[list[str], dict[str, str]]] = []
    for index, node in enumerate(cluster.nodes):
        for local_rank in range(node.ranks):
            rank = len(commands)
            place = {
                "RANK": str(rank),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(node.ranks),
                "CROSSDOCK_NODE": str(index),
            }
            commands.append((node.inside(["taskset", "-c", str(cpus[rank % len(cpus)]), *program]), job | place))
    return run_together(commands)


def run_python(python: Path, task: str, shape: Shape, iterations: int, script: str = "python_ranks.py") -> Report:
    """Runs a task of `script` on two ranks of one node."""
    program = [str(python), str(Path(__file__).with_name(script)), task, *_workload(shape, iterations)]
    job = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CROSSDOCK_THREADS": "1"}
    cpus = cores()
    with tempfile.TemporaryDirectory() as folder:
        program += ["--store", f"{folder}/store"]
        return run_together(
            [(["taskset", "-c", str(cpus[rank % len(cpus)]), *program], job | {"RANK": str(rank)}) for rank in (0, 1)]
        )


def mpi_tunings(cluster: Cluster) -> list[dict[str, str]]:
    """Open MPI settings of which each is the fastest somewhere. MPI is credited with the best."""
    if len(cluster.nodes) == 1:
        return [{"btl_vader_single_copy_mechanism": mechanism} for mechanism in ("cma", "none")]
    linear, pairwise = "1", "2"
    return [
        {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_alltoallv_algorithm": algorithm}
        for algorithm in (linear, pairwise)
    ]


def run_baseline(
    build: Path, cluster: Cluster, shape: Shape, iterations: int, contestant: str, tuning: dict[str, str]
) -> Report:
    cpus = cores()
    shares_memory = any(node.ranks > 1 for node in cluster.nodes)
    settings = {
        "pml": "ob1",
        "btl": ",".join(["self"] + ["vader"] * shares_memory + ["tcp"] * (len(cluster.nodes) > 1)),
        "btl_tcp_if_include": cluster.interface,
        "oob_tcp_if_include": cluster.interface,
        "mpi_yield_when_idle": str(int(cluster.ranks > len(cpus))),
    } | tuning
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(cluster.ranks)]
    extra = {}
    if cluster.remote_shell:
        command += ["--host", ",".join(f"{node.address}:{node.ranks}" for node in cluster.nodes)]
        settings["plm_rsh_agent"] = str(cluster.remote_shell)
        extra["SECOND_NAMESPACE"] = str(cluster.nodes[1].namespace)
    for name, value in settings.items():
        command += ["--mca", name, value]
    command += [str(build / "bench" / "crossdock-bench-baseline"), contestant, *_workload(shape, iterations)]
    command += ["--cpus", ",".join(map(str, cpus))]
    return run_together([(cluster.nodes[0].inside(command), extra)])
