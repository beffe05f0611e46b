"""`python -m crossdock.ray_launch` on a real Ray cluster: a head and two workers, on loopback."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import crossdock
from crossdock.ray_launch.local import local_cluster

from .processes import STUBBORN, alive, wait_for_stubborn, wait_until

pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")  # Ray brings it.

PROGRAM = str(Path(crossdock.__file__).parent / "bin" / "crossdock")


@pytest.fixture(scope="module")
def cluster():
    with local_cluster([0, 1, 1]) as cluster:
        os.environ.update(RAY_ADDRESS=cluster.address, NNODES="2")
        yield cluster


@contextlib.contextmanager
def started(options, *command, cwd=None, **variables):
    with subprocess.Popen(
        [sys.executable, "-m", "crossdock.ray_launch", *options.split(), "--", *map(str, command)],
        env=os.environ | variables,
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def finish(launcher):
    output, errors = launcher.communicate(timeout=300)
    print(output, errors)
    return launcher.returncode, output, errors


def launch(*arguments, **options):
    with started(*arguments, **options) as launcher:
        return finish(launcher)


def test_the_probe_passes_with_the_heads_settings_on_every_worker(cluster):
    code, output, _ = launch("--ranks-per-node 2 --json", PROGRAM, "probe", "--json", "--device=cpu", EP_HIDDEN="96")
    result = json.loads(output)
    assert (code, result["verdict"], result["report"]["verdict"]) == (0, "PASS", "PASS")
    assert (result["report"]["node_sizes"], result["report"]["hidden"]) == ([2, 2], 96)
    assert [rank["node"].split()[0] for rank in result["ranks"]] == ["node-1", "node-1", "node-2", "node-2"]


def test_doctor_compares_the_workers_and_its_output_is_left_as_it_is(cluster):
    code, output, errors = launch("--env CROSSDOCK_TIMEOT=1", PROGRAM, "doctor", "--strict", "--json")
    report = json.loads(output)
    assert (code, report["ranks"]) == (1, 2)
    assert [it["ranks"] for it in report["findings"] if "CROSSDOCK_TIMEOT" in it["message"]] == [[0, 1]]
    assert errors.endswith("ray_launch: FAIL: all 2 ranks exited with code 1\n")


def test_the_train_gate_passes(cluster):
    code, output, _ = launch("", sys.executable, "-m", "crossdock.train_step", "--tiny", "--device=cpu", "--json")
    report = json.loads(output)
    assert (code, report["verdict"], report["ranks"], report["nodes"]) == (0, "PASS", 2, 2)


def test_the_first_failure_comes_first_and_gives_the_exit_code(cluster, tmp_path):
    (tmp_path / "rank.sh").write_text(
        """
        if [ "$RANK" = 2 ]; then echo "the cause: $1" >&2; echo $$ > pid; mv pid failed; exit 4; fi
        until [ -e failed ] && ! kill -0 "$(cat failed)" 2>/dev/null; do sleep 0.1; done
        if [ "$RANK" = 3 ]; then exec sleep 600; fi
        sleep 1  # Well beyond the error with which the workers' clocks are compared.
        seq 200 >&2; echo "connection reset" >&2; exit 1
        """
    )
    text = "$(touch injected); 'a b'"
    code, output, errors = launch("--ranks-per-node 2 --grace 3 --log-dir logs", "sh", "rank.sh", text, cwd=tmp_path)
    assert (code, output) == (4, "")
    assert errors[errors.index("--- ") :].splitlines() == [
        "--- first failure: rank 2 on node-2 (127.0.0.1) exited with code 4",
        f"the cause: {text}",
        "--- ranks 0-1 exited with code 1: connection reset",
        "--- rank 3 had to be stopped",
        "ray_launch: FAIL: rank 2 on node-2 (127.0.0.1) exited with code 4",
    ]
    assert len((tmp_path / "logs" / "rank-1.log").read_text().splitlines()) == 201


@pytest.mark.parametrize(
    ("options", "program", "code", "message"),
    [
        ("--nodes 1", "touch", 1, "expected 1 worker, but 2 joined: node-1 (127.0.0.1), node-2 (127.0.0.1)"),
        ("", "no-such-program", 4, "no program 'no-such-program' on node-1 (127.0.0.1), node-2 (127.0.0.1)"),
        ("--nodes two", "touch", 64, "--nodes is 'two'"),
    ],
)
def test_nothing_starts_on_the_wrong_cluster(cluster, tmp_path, options, program, code, message):
    status, output, _ = launch(f"--json {options}", program, tmp_path / "ran")
    assert status == json.loads(output)["exit_code"] == code
    assert message in json.loads(output)["message"]
    assert not (tmp_path / "ran").exists()


def test_a_missing_worker_and_a_missing_cluster_are_given_up_on(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{unused.getsockname()[1]}"
        with started("--nodes 3 --join-timeout 4", "true") as few:
            code, _, errors = launch(f"--address {nowhere} --join-timeout 2", "true")
            assert code == 4
            assert f"no Ray cluster answered at {nowhere} within 2 s" in errors
            code, _, errors = finish(few)
    assert code == 1
    assert "FAIL: only 2 of 3 workers joined" in errors


def test_the_time_limit_leaves_nothing_running(cluster, tmp_path):
    code, _, errors = launch("--time-limit 1", "sh", "-c", STUBBORN, "-", tmp_path)
    assert code == 1
    assert errors.endswith("FAIL: the --time-limit of 1 s passed; ranks 0-1 had not finished\n")
    assert not alive(wait_for_stubborn(tmp_path, 2))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_nothing_running(cluster, tmp_path, number):
    with started("", "sh", "-c", STUBBORN, "-", tmp_path) as launcher:
        pids = wait_for_stubborn(tmp_path, 2)
        launcher.send_signal(number)
        code, _, errors = finish(launcher)
    assert code == -number
    if number == signal.SIGKILL:
        wait_until(lambda: not alive(pids))
    else:
        assert errors.endswith("FAIL: interrupted by SIGINT; ranks 0-1 had not finished\n")
        assert not alive(pids)


def test_the_local_cluster_has_no_dashboard_and_stays_on_loopback(cluster):
    assert {kind for node in cluster.list_all_nodes() for kind in node.all_processes} == {"gcs_server", "raylet"}
    addresses = []
    for node in cluster.list_all_nodes():
        for (info,) in node.all_processes.values():
            root = psutil.Process(info.process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    addresses += [end.ip for it in process.net_connections() for end in (it.laddr, it.raddr) if end]
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_a_worker_that_dies_is_named(cluster, tmp_path):
    # The last test: the cluster is a worker short afterwards.
    with started("--grace 0.1", "sh", "-c", STUBBORN, "-", tmp_path) as launcher:
        pids = wait_for_stubborn(tmp_path, 2)
        [victim] = [node for node in cluster.worker_nodes if node._ray_params.node_name == "node-2"]
        cluster.remove_node(victim, allow_graceful=False)
        code, _, errors = finish(launcher)
    assert code == 1
    assert "FAIL: rank 1 on node-2 (127.0.0.1) went silent" in errors.splitlines()[-1]
    wait_until(lambda: not alive(pids))
