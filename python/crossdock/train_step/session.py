"""One rank's way through the gate: prepare alone, agree with the others, train, prove the transport."""

from __future__ import annotations

import argparse
import contextlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import torch

from crossdock import _native
from crossdock.determinism import enable_determinism
from crossdock.errors import InvalidArgumentError, MismatchError, UnavailableError
from crossdock.group import resolve
from crossdock.train_step import builtin_backend, megatron_backend, nccl_log, ranks, transport
from crossdock.train_step.plan import LAYERS, SEQUENCES, Plan, make_plan
from crossdock.train_step.report import ExitCode, Objection, Report, log_line, say
from crossdock.train_step.steps import Figures, digest_of, find_no_progress
from crossdock.train_step.trainee import Trainee
from crossdock.train_step.training import train


@dataclass
class Session:
    job: _native.Job
    plan: Plan
    device: torch.device
    versions: dict[str, str | None]
    log: TextIO | None
    nccl_log: Path | None


def prepare(flags: argparse.Namespace, job: _native.Job, cleanup: contextlib.ExitStack) -> Session:
    """All that can be refused without the other ranks. It precedes the first use of CUDA and of NCCL."""
    plan = make_plan(flags, job)
    if plan.deterministic:
        enable_determinism()
    nccl = None
    if (plan.device, plan.dispatcher) == ("cuda", "alltoall"):
        nccl = cleanup.enter_context(nccl_log.recording())
    device = _take_device(plan, job.rank)
    megatron = megatron_backend.require(plan) if plan.backend == "megatron" else None
    versions = {"version": _native.version, "torch_version": str(torch.__version__), "megatron_version": megatron}
    for name, version in versions.items():
        if version is not None:
            job.record(name, version, "installed")

    log = None
    if flags.log is not None and job.rank == 0:
        try:
            log = cleanup.enter_context(open(flags.log, "w", buffering=1))  # noqa: SIM115
        except OSError as error:
            raise InvalidArgumentError(f"--log {flags.log!r} cannot be written: {error.strerror}") from error
    return Session(job, plan, device, versions, log, nccl)


def _take_device(plan: Plan, rank: int) -> torch.device:
    if plan.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnavailableError("--device is cuda, but PyTorch sees no GPU; check the driver, or give --device cpu")
    if plan.dispatcher == "flex" and (reason := _native.cuda_unavailable_reason()):
        raise UnavailableError(f"--dispatcher flex cannot use the GPU: {reason}")
    local_rank = os.environ.get("LOCAL_RANK", "")
    device = torch.device("cuda", (int(local_rank) if local_rank.isdecimal() else rank) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def agree(session: Session) -> tuple[list[int], list[int]]:
    """Collective. Returns each rank's machine and node, or raises the same error on all ranks."""
    job = session.job
    all_gather = resolve(None, job.timeout).all_gather
    job.require_same_settings(all_gather)
    if job.rank == 0:
        say(f"train_step\n{job.describe()}")
    machines, nodes = ranks.gather_places()
    wrong_nodes = job.find_wrong_nodes(all_gather, nodes)
    ranks.fail_together(MismatchError(wrong_nodes) if wrong_nodes else _find_shortage(session, machines))
    if session.device.type == "cuda":
        gpus = ranks.gather(str(torch.cuda.get_device_properties(session.device).uuid))
        ranks.fail_together(find_shared_gpu(gpus))
    return machines, nodes


def find_shared_gpu(gpus: list[str]) -> UnavailableError | None:
    """NCCL refuses two ranks on one GPU, late and obscurely."""
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            return UnavailableError(f"ranks {first} and {rank} share GPU {gpu}; start one rank for each GPU")
    return None


def run(session: Session, machines: list[int], nodes: list[int]) -> Report:
    """Collective. All ranks reach the same verdict."""
    job, plan = session.job, session.plan
    # Each rank draws weights of its own, so that no two experts are alike.
    torch.manual_seed(plan.seed + job.rank)
    backend = megatron_backend if plan.backend == "megatron" else builtin_backend
    trainee = backend.build(plan, session.device, job.timeout)
    history, problem = _take_steps(session, trainee)
    proof = transport.prove(
        trainee, session.device, machines, nodes, session.nccl_log, plan.required_provider, job.timeout
    )
    return _report(session, nodes, history, problem, proof)


def _find_shortage(session: Session, machines: list[int]) -> InvalidArgumentError | None:
    needed = session.plan.least_bytes
    if session.device.type == "cuda":
        available = torch.cuda.mem_get_info(session.device)[0]
    else:
        needed *= machines.count(machines[session.job.rank])
        # Activations, temporaries and the processes themselves come on top.
        available = _native.available_memory() * 3 // 4
    if needed <= available:
        return None
    return InvalidArgumentError(
        f"the model needs over {needed / 2**30:.1f} GiB of {session.plan.device} memory, and "
        f"{available / 2**30:.1f} GiB can be spared; give --tiny, a smaller --hidden or fewer --experts"
    )


def _take_steps(session: Session, trainee: Trainee) -> tuple[list[Figures], str | None]:
    """Stops at the first problem, since all later steps would inherit it."""
    plan, history = session.plan, []
    for step in train(trainee, plan, session.device):
        figures = step.figures
        history.append(figures)
        if session.log is not None:
            session.log.write(log_line(asdict(figures)))
        if session.job.rank == 0:
            say(f"step {figures.step} of {plan.steps}: loss {figures.loss:.4f}, spread {figures.loss_spread:.2g}")
        if problem := step.find_problem(plan.ep, plan.dtype):
            return history, problem
    return history, find_no_progress(history[0], history[-1])


def _report(
    session: Session, nodes: list[int], history: list[Figures], problem: str | None, proof: transport.Proof
) -> Report:
    plan, shape, first, last = session.plan, session.plan.shape, history[0], history[-1]
    sizes = [nodes.count(node) for node in range(max(nodes) + 1)]
    digest = digest_of([(each.losses_digest, each.weights_digest) for each in history])
    # Newest first, because max() keeps a NaN only in front, and one can be only in the last step.
    worst = {
        name: max(getattr(each, f"{name}_spread") for each in reversed(history))
        for name in ("loss", "token", "gradient")
    }
    fields = {
        "ranks": len(nodes),
        "nodes": len(sizes),
        "node_sizes": sizes,
        "ep": plan.ep,
        "backend": plan.backend,
        "dispatcher": plan.dispatcher_name,
        "device": plan.device,
        "dtype": plan.dtype,
        "deterministic": plan.deterministic,
        "tokens": SEQUENCES * shape.sequence,
        "hidden": shape.hidden,
        "experts": shape.experts,
        "topk": shape.topk,
        **session.versions,
        "digest": digest,
        "losses": [each.loss for each in history],
        "checks": {"steps": len(history), "first_loss": first.loss, "last_loss": last.loss}
        | {f"worst_{name}_spread": spread for name, spread in worst.items()},
        "provider": proof.provider,
        "fabric": proof.fabric,
    }
    backend = f"Megatron-Core {session.versions['megatron_version']}" if plan.backend == "megatron" else plan.backend
    rows = [
        ["job", f"{_counted(len(nodes), 'rank')} on {_counted(len(sizes), 'node')}, EP {plan.ep}, {plan.device}"],
        ["backend", f"{backend}, {plan.dispatcher_name}"],
        ["model", f"{LAYERS} layers, hidden {shape.hidden}, {shape.experts} experts, top-{shape.topk}, {plan.dtype}"],
        ["loss", f"{first.loss:.4f} to {last.loss:.4f} in {_counted(len(history), 'step')}"],
        ["spread", ", ".join(f"{name} {spread:.2g}" for name, spread in worst.items()) + ", at worst"],
        *proof.rows,
        ["digest", digest],
    ]
    objections = [Objection(ExitCode.FAIL, problem)] if problem else []
    return Report.of_run(objections + proof.objections, fields, rows)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
