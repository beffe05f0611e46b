"""The parts of ray_launch that need no cluster."""

import json
import os
import random
import signal

import pytest

from crossdock.ray_launch import report, variables
from crossdock.ray_launch.agent import LOG, OUTPUT, Agent
from crossdock.ray_launch.options import parse
from crossdock.ray_launch.result import LaunchError, Rank, judge

from .processes import STUBBORN, alive, wait_for_stubborn


def _ranks(*statuses, order=None):
    times = order or range(len(statuses))
    return [
        Rank(rank, "host", ended=time, status=-15 if status == "stopped" else status, stopped=status == "stopped")
        for rank, (status, time) in enumerate(zip(statuses, times, strict=True))
    ]


@pytest.mark.parametrize(
    ("statuses", "code", "message"),
    [
        ((0, 0), 0, "2 ranks on 1 node"),
        ((0, 2, 2), 2, "ranks 1-2 exited with code 2"),
        ((2, 1), 1, "rank 1 on host exited with code 1"),
        ((4, 1), 4, "rank 0 on host exited with code 4"),
        ((1, 4), 1, "rank 0 on host exited with code 1"),
        ((64, 64), 64, "all 2 ranks exited with code 64"),
        ((0, 137), 1, "rank 1 on host exited with code 137"),
        ((0, -9), 1, "rank 1 on host died of signal 9 (Killed)"),
        ((2, "stopped"), 1, "rank 1 did not finish with the others"),
        ((0, None), 1, "rank 1 on host went silent, with the worker or its Ray process"),
    ],
)
def test_one_verdict(statuses, code, message):
    verdict = judge(_ranks(*statuses), 1)
    assert (verdict.exit_code, verdict.message) == (code, message)


def test_only_ranks_that_all_pass_make_a_pass():
    draw = random.Random(0)
    for _ in range(500):
        statuses = draw.choices([0, 1, 2, 3, 4, 64, -11, None, "stopped"], [20] + [1] * 8, k=draw.randint(1, 6))
        verdict = judge(_ranks(*statuses, order=[draw.random() for _ in statuses]), 2)
        assert (verdict.exit_code == 0) == (set(statuses) == {0})
        assert verdict.exit_code in (0, 1, 2, 4, 64)
        assert report.as_text(verdict).splitlines()[-1].startswith(f"ray_launch: {verdict.word}: ")
        assert json.loads(report.as_json(verdict, None, '{"loss": NaN}'))["report"] is None


def test_the_cause_comes_first_and_its_consequences_take_one_line():
    ranks = _ranks(1, 1, 1, 1, order=[1, 2, 4, 3])
    for rank in ranks:
        rank.log = f"noise\ncrossdock: rank {rank.rank} stops because it failed; rank 2 prints the cause\n".encode()
    ranks[2].log = b"the cause \xff\n"
    assert report.as_text(judge(ranks, 2)).splitlines() == [
        "--- first failure: rank 2 on host exited with code 1",
        "the cause \ufffd",
        "--- ranks 0-1, 3 exited with code 1: crossdock: rank N stops because it failed; rank 2 prints the cause",
        "ray_launch: FAIL: all 4 ranks exited with code 1",
    ]


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ("--nodes 2 crossdock probe", {}, "give the command after --"),
        ("--nodes 2 --hidden 7 -- x", {}, "--hidden is no option"),
        ("-- x", {}, "with --nodes or NNODES"),
        ("-- x", {"NNODES": "2", "NUM_NODES": "4"}, "NNODES=2 but NUM_NODES=4"),
        ("-- x", {"NNODES": "1:4"}, "NNODES is '1:4'"),
        ("--nodes 0 -- x", {}, "--nodes is '0'"),
        ("--nodes 1 -- x", {"GPUS_PER_NODE": "eight"}, "GPUS_PER_NODE is 'eight'"),
        ("--nodes 1 --time-limit nan -- x", {}, "--time-limit: 'nan'"),
        ("--nodes 1 --env RANK=1 -- x", {}, "sets that variable itself"),
        ("--nodes 1 --env ABSENT -- x", {}, "it is not set here"),
        ("--nodes 1 --env hf_hush -- x", {}, "^--env names no variable that is set here; give NAME or NAME=VALUE$"),
        ("--nodes 1 --env =1 -- x", {}, "NAME or NAME=VALUE"),
        ("--nodes 1 -- /bin/torchrun x", {}, "starts the ranks itself"),
    ],
)
def test_bad_usage(arguments, environment, message):
    with pytest.raises(LaunchError, match=message) as caught:
        parse(arguments.split(), environment)
    assert caught.value.exit_code == 64


def test_settings_have_origins_and_no_secrets():
    environment = {"NUM_NODES": " 3\r", "GPUS_PER_NODE": "8", "EP_TOPK": "2", "HF_TOKEN": "hush", "OTHER": "1"}
    options = parse(["--ranks-per-node=1", "--env=HF_TOKEN", "--env=A=b=c", "--", "run", "--", "x"], environment)
    assert options.command == ["run", "--", "x"]
    assert options.variables == {"EP_TOPK": "2", "HF_TOKEN": "hush", "A": "b=c"}
    assert options.settings["nodes"] == {"value": 3, "origin": "NUM_NODES"}
    assert options.settings["ranks_per_node"] == {"value": 1, "origin": "--ranks-per-node"}
    assert "hush" not in str(options.settings)


def test_each_job_has_its_own_token_and_ipv6_hosts_get_brackets():
    first, second = (variables.of_ranks(2, 3, "::1", (1, 2), {})[1][4] for _ in range(2))
    assert (first["RANK"], first["LOCAL_RANK"], first["GROUP_RANK"]) == ("4", "1", "1")
    assert first["CROSSDOCK_RENDEZVOUS"] == "[::1]:2"
    assert first["CROSSDOCK_TOKEN"] != second["CROSSDOCK_TOKEN"]
    assert set(first) <= variables.OWN_VARIABLES


def test_workers_are_the_live_nodes_with_gpus_if_any_has_them():
    cluster = pytest.importorskip("crossdock.ray_launch.cluster")

    def node(name, alive=True, **resources):
        names = {"NodeManagerAddress": name, "NodeManagerHostname": name, "NodeName": name, "NodeID": name}
        return {**names, "Alive": alive, "Resources": resources}

    def chosen(nodes, resource=None):
        return [str(worker) for worker in cluster.workers_among(nodes, resource)[0]]

    nodes = [node("head", CPU=4), node("b", CPU=9, GPU=8, efa=1), node("a", CPU=9, GPU=8), node("c", False, GPU=8)]
    assert chosen(nodes) == ["a", "b"]
    assert chosen(nodes, "efa") == ["b"]
    assert chosen([nodes[0], nodes[3]]) == []
    assert chosen([node("head"), node("a", CPU=1)]) == ["a"]


def _follow(agent, stop=False):
    text, endings = {}, {}
    while True:
        news = agent.poll(stop)
        for rank, kind, data in news.text:
            text[rank, kind] = text.get((rank, kind), b"") + data
        endings |= {rank: (status, stopped) for rank, status, stopped, _ in news.endings}
        if news.finished:
            return text, endings


def test_an_agent_delivers_all_output_and_each_ending(monkeypatch):
    monkeypatch.setenv("NUM_NODES", "left over")
    script = 'head -c 1000000 /dev/zero; echo "$RANK$NUM_NODES" >&2; [ "$RANK" = 0 ] && exit 3; kill -USR1 $$'
    agent = Agent()
    agent.start(["sh", "-c", script], {0: {"RANK": "0"}, 1: {"RANK": "1"}}, None)
    text, endings = _follow(agent)
    assert text == {(0, OUTPUT): bytes(1000000), (0, LOG): b"0\n", (1, LOG): bytes(1000000) + b"1\n"}
    assert endings == {0: (3, False), 1: (-signal.SIGUSR1, False)}


def test_a_file_that_is_no_program_is_unavailable(tmp_path):
    (tmp_path / "script").write_text("#!/bin/sh\r\n")
    (tmp_path / "script").chmod(0o755)
    agent = Agent()
    agent.start(["./script"], {1: {}}, str(tmp_path))
    text, endings = _follow(agent)
    assert text[1, LOG].startswith(b"cannot start ./script: ")
    assert endings == {1: (4, False)}


def test_what_a_rank_leaves_behind_ends_with_it(tmp_path):
    agent = Agent()
    agent.start(["sh", "-c", STUBBORN, "-", str(tmp_path)], {0: {"RANK": "0"}}, None)
    pids = wait_for_stubborn(tmp_path, 1)
    os.kill(int((tmp_path / "rank-0.pid").read_text()), signal.SIGKILL)
    assert _follow(agent)[1] == {0: (-signal.SIGKILL, False)}
    assert not alive(pids)
