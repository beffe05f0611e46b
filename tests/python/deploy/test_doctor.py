"""`doctor --python` and `--image`, on stand-in packages. test_workers.py has the real ones, in a uv project."""

import sys
import venv

import pytest

from .tools import PROGRAM, findings, refusal, run, write

VERSION = run(PROGRAM, "--version").stdout.split()[1]
OURS = {
    "deep_ep/__init__.py": "from deep_ep._adapter import *",
    "deep_ep/_adapter.py": "",
    "crossdock/__init__.py": f"__version__ = {VERSION!r}",
    "crossdock/_native.py": "cuda_architectures = lambda: 'sm_90'",
}
FRAMEWORKS = {
    "torch.py": "__version__ = '2.11.0'",
    "megatron/core/transformer/moe/fused_a2a.py": "HAVE_DEEP_EP = True",
    "transformers.py": "",
    "ray.py": "",
    "nemo_rl/algorithms/grpo.py": "",
}


@pytest.fixture
def install(tmp_path):
    """Returns the interpreter of an environment that has just these files."""
    venv.create(tmp_path / "venv", symlinks=True)
    packages = tmp_path / "venv/lib/python{}.{}/site-packages".format(*sys.version_info)

    def install(files):
        for name, text in files.items():
            if text is not None:
                write(packages / name, text)
        return tmp_path / "venv/bin/python3"

    return install


def check(report, name):
    (found,) = [each for each in report["checks"] if each["name"] == name]
    return found


def test_ours_passes(install):
    report, _ = findings("--python", install(OURS), status=0)
    assert check(report, "python")["status"] == "ok"
    assert f"deep_ep is Crossdock {VERSION}" in check(report, "python")["details"][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deep_ep/__init__.py": None, "deep_ep/_adapter.py": None}, "has no deep_ep"),
        ({"deep_ep/__init__.py": "raise SystemExit"}, "deep_ep/__init__.py, which is not Crossdock's"),
        ({"deep_ep/__init__.py": None}, "site-packages/deep_ep, which is not Crossdock's"),
        ({"deep_ep_cpp.so": ""}, "gets deep_ep_cpp from"),
        ({"crossdock/_native.py": None}, "cannot import crossdock: ModuleNotFoundError"),
        (
            {"deep_ep/_adapter.py": "import torch"},
            "cannot import deep_ep: ModuleNotFoundError: No module named 'torch'",
        ),
        ({"deep_ep/_adapter.py": "import os; os.kill(os.getpid(), 9)"}, "cannot import deep_ep: it crashed (Killed)"),
    ],
)
def test_any_other_deep_ep_fails(install, changes, message):
    _, (error,) = findings("--python", install(OURS | changes), status=1)
    assert message in error


def test_p22_a_copy_that_hides_ours_is_named(install, tmp_path):
    python = install(OURS | {"sly.py": f"import sys; sys.path.insert(0, {str(tmp_path / 'DeepEP')!r})"})
    other = write(tmp_path / "DeepEP/deep_ep/__init__.py", "")
    for place in {"cwd": tmp_path / "DeepEP"}, {"env": {"PYTHONPATH": str(tmp_path / "DeepEP")}}:
        _, (error,) = findings("--python", python, status=1, **place)
        assert f"from {other}, which is not Crossdock's and hides {tmp_path}/venv" in error
    _, (error,) = findings("--python", python, "--import", "sly", status=1)
    assert f"once its frameworks are imported, {python} gets deep_ep from {other}" in error


def test_each_interpreter_is_judged(install, tmp_path):
    _, errors = findings("--python", tmp_path / "none", "--python", install(OURS), "--python", "true", status=1)
    assert [error.split(" cannot be run")[0] for error in errors] == [f"python: {tmp_path}/none", "python: true"]


def test_another_version_is_a_warning(install):
    report, _ = findings("--python", install(OURS | {"crossdock/__init__.py": "__version__ = '0.0.1'"}), status=0)
    assert check(report, "python")["status"] == "warning"


def test_an_image_is_checked_without_its_node_or_a_launcher(install):
    python = install(OURS | FRAMEWORKS)
    env = {"PATH": str(python.parent), "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    report, _ = findings("--image", "--profile", "aws-efa-gda", env=env, status=None)
    for name in "rdma-ports", "instance", "gdrdrv", "locked-memory", "profile", "ranks":
        assert check(report, name)["details"] == ["--image"]
    assert "efa-driver" not in str(check(report, "versions"))
    assert "the extension of python3: sm_90" in check(report, "cuda-kernels")["details"]
    assert check(report, "frameworks")["status"] == "ok"
    assert check(report, "frameworks")["details"][0] == "python3: torch 2.11.0"
    assert len(check(report, "frameworks")["details"]) == len(FRAMEWORKS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crossdock/_native.py": "cuda_architectures = str"}, "python3 was built without Crossdock's CUDA kernels"),
        ({"nemo_rl/algorithms/grpo.py": "import decord"}, "nemo_rl.algorithms.grpo: ModuleNotFoundError: No module"),
        ({"megatron/core/transformer/moe/fused_a2a.py": "HAVE_DEEP_EP = False"}, "went on without it"),
        ({"torch.py": "import os; os._exit(0)"}, "cannot import torch: it exited with status 0"),
        ({"ray.py": "import os; raise OSError(os.environ['HF_TOKEN'])"}, "cannot import ray: OSError: <redacted>"),
    ],
)
def test_p6_an_image_that_lacks_something_fails(install, changes, message):
    python = install(OURS | FRAMEWORKS | changes)
    _, errors = findings("--image", "--python", python, env={"HF_TOKEN": "hush-hush"}, status=1)
    (error,) = [error for error in errors if str(python) in error]
    assert message in error


def test_an_import_that_hangs_is_given_up(install):
    python = install(OURS | {"slow.py": "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(4)"})
    _, errors = findings("--python", python, "--import", "slow", "--import-timeout", "1", status=1)
    assert "did not finish within 1 s" in errors[0]


def test_bad_flags_are_refused():
    assert "give one module" in refusal("doctor", "--import", "torch, ray")
    assert "--python is empty" in refusal("doctor", "--python", "")
