"""Runs a function on real processes that share a Gloo group on loopback.

Importing torch takes seconds, so ranks are forked from a server, itself forked once the tests have been collected.
Ranks therefore have whatever the test modules import at their top, and none of the threads that tests start later.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

_FORK = multiprocessing.get_context("fork")
# After one rank has failed, how long the others get to report too.
_GRACE_SECONDS = 3


@dataclass(frozen=True)
class World:
    """What a rank's function is given first."""

    rank: int
    size: int
    group: dist.ProcessGroup
    device: torch.device
    #: A folder that all ranks of this launch share.
    folder: Path


@dataclass(frozen=True)
class _Launch:
    work: bytes
    environments: list[dict[str, str]]
    device: str
    timeout: float
    may_die: frozenset[int]
    folder: Path


class Server:
    def __init__(self) -> None:
        self._pipe, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=_serve, args=(theirs, self._pipe))
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def run(
        self,
        function: Callable,
        ranks: int,
        *args,
        nodes: Sequence[int] | None = None,
        env: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None,
        device: str = "cpu",
        timeout: float = 120,
        may_die: Collection[int] = (),
        **kwargs,
    ) -> list:
        """Returns each rank's `function(world, *args, **kwargs)`, or fails the test with every rank's trouble.

        `nodes` are the sizes of consecutive nodes. `env` may be a function of the rank. Ranks in `may_die` may exit or
        be killed, and their result is then None. No rank exits by itself before all have returned.
        """
        node_of = [node for node, size in enumerate(nodes or [ranks]) for _ in range(size)]
        assert len(node_of) == ranks, f"nodes {nodes} do not hold {ranks} ranks"
        environments = [
            {
                "GLOO_SOCKET_IFNAME": "lo",
                "CROSSDOCK_IFACE": "lo",
                "CROSSDOCK_NODE": str(node_of[rank]),
                "CROSSDOCK_TIMEOUT": str(timeout),
                **(env(rank) if callable(env) else env or {}),
            }
            for rank in range(ranks)
        ]
        with tempfile.TemporaryDirectory(prefix="crossdock-test-") as name:
            work = cloudpickle.dumps((function, args, kwargs))
            launch = _Launch(work, environments, str(device), timeout, frozenset(may_die), Path(name))
            self._pipe.send(launch)
            return _collect(launch, self._pipe.recv())


def _collect(launch: _Launch, endings: dict[int, tuple[str, bytes | str]]) -> list:
    results, troubles = [], []
    for rank, (ending, detail) in sorted(endings.items()):
        log = launch.folder / f"{rank}.log"
        output = log.read_text(errors="replace") if log.exists() else ""
        results.append(pickle.loads(detail) if ending == "returned" else None)
        if ending == "skipped":
            pytest.skip(detail)
        if ending == "returned" or (ending == "died" and rank in launch.may_die):
            sys.stdout.writelines(f"[rank {rank}] {line}\n" for line in output.splitlines())
        else:
            troubles.append(f"---- rank {rank} {ending}\n{detail}\n{output}")
    if troubles:
        pytest.fail("\n".join(troubles), pytrace=False)
    return results


def _die_with_parent() -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _start_libfabric() -> None:
    """It takes longer to start than most tests to run, so the server starts it once for all ranks."""
    # Its PSM providers would otherwise take over signals.
    os.environ.update(IPATH_NO_BACKTRACE="1", HFI_NO_BACKTRACE="1")
    with contextlib.suppress(OSError):
        library = ctypes.CDLL(os.environ.get("CROSSDOCK_LIBFABRIC", "libfabric.so.1"))
        providers_only = ctypes.c_uint64(1 << 54)
        library.fi_getinfo(library.fi_version(), None, None, providers_only, None, ctypes.byref(ctypes.c_void_p()))


def _serve(pipe, parents_end) -> None:
    _die_with_parent()
    parents_end.close()
    # Where there is a GPU, providers may initialise CUDA, which forked ranks could then not use.
    if not torch.cuda.is_available():
        _start_libfabric()
    gc.freeze()  # A collection in a rank would otherwise copy every page that holds an object.
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(_supervise(pipe.recv()))


def _supervise(launch: _Launch) -> dict[int, tuple[str, bytes | str]]:
    processes, running, endings = [], {}, {}
    for rank in range(len(launch.environments)):
        reader, writer = _FORK.Pipe(duplex=False)
        processes.append(_FORK.Process(target=_rank_main, args=(launch, rank, writer)))
        processes[rank].start()
        writer.close()
        running[reader] = rank

    deadline = time.monotonic() + launch.timeout
    while running and (ready := multiprocessing.connection.wait(running, deadline - time.monotonic())):
        for reader in ready:
            rank = running.pop(reader)
            try:
                endings[rank] = reader.recv()
            except EOFError:
                processes[rank].join()
                endings[rank] = ("died", f"exit code {processes[rank].exitcode}")
            if endings[rank][0] != "returned" and rank not in launch.may_die:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    for rank in running.values():
        endings[rank] = ("was still running", "")
        os.kill(processes[rank].pid, signal.SIGUSR2)
    if running:
        time.sleep(0.5)  # For the stacks to be written.
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    for process in processes:
        process.join()
    return endings


def _rank_main(launch: _Launch, rank: int, report) -> None:
    _die_with_parent()
    os.setpgid(0, 0)
    log = os.open(launch.folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR2, log)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(launch.environments[rank])
    # A fork discards torch's thread pool, and autograd's threads would race to rebuild it.
    torch.set_num_threads(1)
    try:
        function, args, kwargs = pickle.loads(launch.work)
        report.send(("returned", cloudpickle.dumps(function(_join(launch, rank), *args, **kwargs))))
    except pytest.skip.Exception as skip:
        report.send(("skipped", str(skip)))
    except BaseException:
        report.send(("failed", traceback.format_exc()))
    while True:
        time.sleep(60)


def _join(launch: _Launch, rank: int) -> World:
    size = len(launch.environments)
    device = torch.device(launch.device)
    if device.type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = dist.FileStore(str(launch.folder / "store"), size)
    timeout = datetime.timedelta(seconds=launch.timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    return World(rank, size, dist.group.WORLD, device, launch.folder)
