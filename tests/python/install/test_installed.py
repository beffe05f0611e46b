"""The package as pip installs it. `make test-wheel` goes further, in new environments."""

import ast
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from crossdock import _native

PACKAGE = Path(_native.__file__).parent
installed = pytest.mark.skipif(not (PACKAGE / "bin").exists(), reason="crossdock is imported from its source folder")


def test_the_stub_lists_what_the_extension_has():
    def declared(body):
        names = {node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_") for node in body}
        return {name for name in names if not name.startswith("_")}

    def public(thing):
        return {name for name in vars(thing) if not name.startswith("_")}

    stub = ast.parse((PACKAGE / "_native.pyi").read_text()).body
    assert declared(stub) == public(_native)
    for node in stub:
        if isinstance(node, ast.ClassDef):
            assert declared(node.body) == public(getattr(_native, node.name))
    assert (PACKAGE / "py.typed").exists()


@installed
def test_the_native_parts_need_only_the_c_and_cpp_runtimes():
    for binary in (_native.__file__, PACKAGE / "bin" / "crossdock"):
        lines = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout.splitlines()
        foreign = {line.split(".")[0].strip() for line in lines if "=>" in line and str(PACKAGE) not in line}
        assert "libc" in foreign
        assert foreign <= {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    assert importlib.metadata.version("crossdock") == _native.version


COLD_START = """
import os, sys, torch, torch.distributed as dist
import crossdock.engine

rank = 2 * (os.fork() == 0)
rank += os.fork() == 0
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=4)
engine = crossdock.engine.Engine(None, 4)
got = engine.dispatch(torch.full((1, 8), rank + 1.0), torch.arange(4)[None])
os.write(1, b"%d " % engine.combine(got.rows, got.route).rows[0, 0])
dist.destroy_process_group()
"""


@installed
def test_h38_the_package_and_the_command_run_with_no_environment_and_no_home(tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)

    def run(*command):
        environment = {"HOME": str(home), "PATH": str(home), "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=120)

    ranks = run(sys.executable, "-c", COLD_START, tmp_path / "store")
    assert sorted(map(int, ranks.stdout.split())) == [4, 8, 12, 16], ranks.stderr
    command = Path(sys.executable).with_name("crossdock")
    probe = run(command, "probe", "--ranks", "2", "--tokens", "4", "--device", "cpu", "--json")
    assert (probe.returncode, json.loads(probe.stdout)["verdict"]) == (0, "PASS")
    assert run(command, "probe", "--no-such-option").returncode == 64
    assert not list(home.iterdir())
