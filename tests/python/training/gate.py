"""Runs the gate in forked ranks, which are spared the seconds that importing torch and Megatron takes."""

import contextlib
import io
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  Optimisers import it.

import crossdock
from crossdock.megatron import import_core
from crossdock.train_step.flags import parse_flags
from crossdock.train_step.gate import run_gate

HAS_MEGATRON = find_spec("megatron") is not None
needs_megatron = pytest.mark.skipif(not HAS_MEGATRON, reason="megatron-core is not installed")
BACKENDS = ["builtin", pytest.param("megatron", marks=needs_megatron)]
THREE_NODES = [1, 1, 1]
#: For processes that are not forked.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CROSSDOCK_IFACE": "lo", "CUDA_VISIBLE_DEVICES": ""}

FLEX_BACKENDS = ["deepep", "hybridep"]
if HAS_MEGATRON:
    import_core()
    if hasattr(sys.modules["megatron.core.transformer.moe.fused_a2a"], "deepepv2_dispatch"):
        FLEX_BACKENDS.append("deepepv2")


def enter(world, *arguments):
    """On a rank: the gate's exit code and standard output."""
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(world.rank))
    output = io.StringIO()
    return run_gate(parse_flags(["--tiny", *map(str, arguments)]), output), output.getvalue()


def run(run_ranks, nodes, *arguments, fault=None, env=None):
    """The JSON report, after checking that all ranks agree with it. Each runs within the context `fault(world)`."""

    def rank(world):
        with fault(world) if fault else contextlib.nullcontext():
            return enter(world, "--json", *arguments)

    codes, outputs = zip(*run_ranks(rank, sum(nodes), nodes=nodes, env=env), strict=True)
    report = json.loads(outputs[0])
    assert not any(outputs[1:])
    assert set(codes) == {report["exit_code"]}
    return report


def program(*arguments):
    """Runs the `crossdock` program that lies in the package."""
    path = Path(crossdock.__file__).with_name("bin") / "crossdock"
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, timeout=60)
