"""The train-step gate on healthy jobs."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from crossdock.engine import Engine

from .gate import BACKENDS, FLEX_BACKENDS, HAS_MEGATRON, ON_LOOPBACK, THREE_NODES, enter, needs_megatron, program, run

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these groups are Gloo's")


def check_passed(report, sizes):
    assert (report["verdict"], report["exit_code"], report["problems"]) == ("PASS", 0, [])
    assert (report["ranks"], report["nodes"], report["node_sizes"]) == (sum(sizes), len(sizes), sizes)
    assert report["losses"] == sorted(report["losses"], reverse=True)
    fabric = report["fabric"]
    assert (fabric["tested"], fabric["loopback"]) == (True, True)
    assert all(node["bytes_sent"] >= 2 << 20 and node["counter_growth"] >= 1 << 20 for node in fabric["nodes"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_dispatcher_passes_on_three_nodes_with_the_same_losses(run_ranks, backend):
    common = ["--backend", backend, "--require-provider", "tcp"]
    reference = run(run_ranks, THREE_NODES, *common, "--dispatcher", "alltoall")
    check_passed(reference, THREE_NODES)
    assert reference["fabric"]["library"] == "Gloo"
    for choice in [["--flex-backend", name] for name in FLEX_BACKENDS] if backend == "megatron" else [[]]:
        report = run(run_ranks, THREE_NODES, *common, *choice)
        check_passed(report, THREE_NODES)
        assert report["dispatcher"] == " ".join(["flex", *choice[1:]])
        assert report["fabric"]["library"].startswith("libfabric")
        assert report["checks"]["worst_token_spread"] < 1e-5
        assert report["losses"] == pytest.approx(reference["losses"], abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_copies_of_the_experts_in_bf16_on_unequal_nodes(run_ranks, backend):
    check_passed(run(run_ranks, [1, 3], "--backend", backend, "--ep", 2, "--dtype", "bf16", "--topk", 1), [1, 3])


@contextlib.contextmanager
def random_delays(_):
    """Before every call of the engine, and different in every run."""
    generator = random.Random()

    def delayed(call):
        def slow(*args, **kwargs):
            time.sleep(generator.choice([0, 0, 0, 0.004]) * generator.random())
            return call(*args, **kwargs)

        return slow

    with mock.patch.multiple(
        Engine, **{name: delayed(getattr(Engine, name)) for name in ("dispatch", "dispatch_along", "combine")}
    ):
        yield


@needs_megatron
def test_two_long_deterministic_runs_agree_whatever_the_timing(run_ranks, tmp_path):
    def log_of(name, *arguments):
        common = ["--backend", "megatron", "--dispatcher", "flex", "--deterministic", "--log", tmp_path / name]
        report = run(run_ranks, THREE_NODES, *common, "--topk", 4, *arguments, fault=random_delays)
        check_passed(report, THREE_NODES)
        return tmp_path / name

    first, second = log_of("first", "--steps", 50), log_of("second", "--steps", 50)
    comparison = json.loads(program("compare", "--json", first, second).stdout)
    assert (comparison["verdict"], comparison["ignored_keys"]) == ("PASS", ["step_seconds"])
    assert comparison["matching"] == comparison["compared"] >= 50 * 8

    other = json.loads(program("compare", "--json", first, log_of("other", "--steps", 2, "--seed", 1)).stdout)
    assert other["verdict"] == "FAIL"
    assert other["differing"] > 0


def test_one_node_proves_nothing_about_a_fabric(run_ranks):
    def rank(world):
        return enter(world), enter(world, "--require-provider", "efa")

    (passed, text), (unproven, objection) = run_ranks(rank, 2)[0]
    assert (passed, unproven) == (0, 2)
    assert "not tested: all ranks are on one node" in text
    assert text.endswith("\nPASS\n")
    assert objection.endswith("cannot be met on one node; run on two or more\nINCONCLUSIVE\n")


def test_under_torchrun_the_report_alone_is_printed_and_verifies_a_recipe(tmp_path):
    backend = "megatron" if HAS_MEGATRON else "builtin"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    as_own_node = ["sh", "-c", 'CROSSDOCK_NODE=$RANK exec "$@"', "sh"]
    gate = [sys.executable, "-m", "crossdock.train_step", "--tiny", "--json", "--backend", backend]
    environment = os.environ | ON_LOOPBACK | {"NNODES": "2"}
    done = subprocess.run(torchrun + as_own_node + gate, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    check_passed(json.loads(done.stdout), [1, 1])

    (tmp_path / "report.json").write_text(done.stdout)

    def record(dispatcher):
        recipe = f"--expert-model-parallel-size 2 --num-experts 12 --moe-router-topk 2 --hidden-size 64 {dispatcher}"
        card = ["card", "record", "--json", "--report", tmp_path / "report.json", "--world", 2]
        return json.loads(program(*card, "--", *recipe.split()).stdout)

    verification = record("--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep")["card"][
        "verification"
    ]
    assert (verification["command"], verification["nodes"], verification["loopback"]) == ("train_step", 2, True)
    assert verification["figures"]["last_loss"] < verification["figures"]["first_loss"]
    assert "dispatcher" in record("--moe-token-dispatcher-type alltoall")["objections"][0]
