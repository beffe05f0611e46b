"""NeMo-RL's environments, made by the image's scripts with the real uv."""

import importlib.util
import platform
import shutil
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomlkit

from .project import MEGATRON_WORKER, VLLM_WORKER, copy_of_deploy, files_of, make_project, make_repository, uv_variables
from .tools import DEPLOY, findings, make_wheel, run, write

TOOL = DEPLOY / "nemo_project.py"


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """NeMo-RL as it is fetched, and as it is after `relock`. The wheels hold our real packages."""
    folder = tmp_path_factory.mktemp("site")
    env = uv_variables(folder)
    # This wheel of PyTorch only points to the real one.
    original = make_project(folder, env, {"torch.pth": str(folder_of("torch").parent)})
    wheels = folder / "our wheels"
    tag = "cp{0}{1}-cp{0}{1}-".format(*sys.version_info) + sysconfig.get_platform().replace("-", "_")
    make_wheel(wheels, "crossdock", "0.1.0", files_of(folder_of("crossdock")), ["torch>=2.8"], tag)
    adapter = files_of(folder_of("deep_ep")) | files_of(folder_of("deep_ep_cpp"))
    make_wheel(wheels, "deep_ep", "2.1.0+crossdock", adapter, ["crossdock"])
    patched = shutil.copytree(original, folder / "patched")
    run(TOOL, "relock", patched, wheels, env=env)
    return SimpleNamespace(folder=folder, env=env, original=original, patched=patched, wheels=wheels)


@pytest.fixture
def copy(site, tmp_path):
    """Beside the original, since a lock's paths may be relative."""
    return lambda project: shutil.copytree(project, site.folder / tmp_path.name)


def contents(project):
    return [(project / name).read_text() for name in ("pyproject.toml", "uv.lock")]


def test_p17_workers_load_our_deep_ep_only_once_the_lock_names_it(site, copy, tmp_path):
    project = copy(site.original)
    python = tmp_path / MEGATRON_WORKER / "bin/python"
    env = {**site.env, "UV_PROJECT_ENVIRONMENT": str(tmp_path / MEGATRON_WORKER)}
    start_worker = ["uv", "run", "--locked", "--extra", "mcore", "--directory", project, "true"]

    # Installing ours by hand does not survive the start of a worker.
    run(*start_worker, env=env)
    run("uv", "pip", "install", "--no-deps", "--python", python, *site.wheels.iterdir(), env=env)
    run(*start_worker, env=env)
    _, (error,) = findings("--python", python, status=1)
    assert f"gets deep_ep from {tmp_path}" in error and "not Crossdock's" in error

    run(DEPLOY / "build-workers", project, site.wheels, env={**site.env, "NEMO_RL_VENV_DIR": str(tmp_path)})
    run(*start_worker, env=env)
    report, _ = findings("--python", python, env={"OMP_NUM_THREADS": "1"}, status=0)
    (result,) = [each for each in report["checks"] if each["name"] == "python"]
    assert result["status"] == "ok" and f"at {tmp_path / MEGATRON_WORKER}/lib" in result["details"][0]
    assert list((tmp_path / VLLM_WORKER).glob("lib/*/site-packages/deep_ep/_adapter"))
    assert not list(tmp_path.glob("*/lib/*/site-packages/deep_ep_cpp.py"))


def test_p17_nothing_else_changes(site):
    def versions(project):
        return {each["name"]: each["version"] for each in tomlkit.parse(contents(project)[1]).unwrap()["package"]}

    assert versions(site.patched) == versions(site.original) | {"deep-ep": "2.1.0+crossdock", "crossdock": "0.1.0"}
    manifest = contents(site.patched)[0]
    assert "DeepEP" not in manifest and "must survive" in manifest and "sys_platform" in manifest


def test_p17_a_lock_that_would_move_is_refused_and_undone(site, copy):
    project = copy(site.original)
    write(project / "pyproject.toml", contents(project)[0].replace('"transformers",', '"transformers", "msgpack>1",'))
    before = contents(project)
    assert "would also bring in msgpack 9.0" in run(TOOL, "relock", project, site.wheels, env=site.env, status=1).stderr
    assert contents(project) == before


@pytest.mark.parametrize("undone", ["lock", "extra", "metadata"])
def test_p19_a_patch_that_is_partly_there_is_seen_and_completed(site, copy, undone):
    project = copy(site.patched)
    document, original = (tomlkit.parse(contents(each)[0]) for each in (project, site.original))
    if undone == "lock":
        shutil.copy(site.original / "uv.lock", project)
    elif undone == "extra":
        document["project"]["optional-dependencies"]["vllm"] = original["project"]["optional-dependencies"]["vllm"]
    else:
        document["tool"]["uv"]["dependency-metadata"] = original["tool"]["uv"]["dependency-metadata"]
    write(project / "pyproject.toml", tomlkit.dumps(document))
    assert undone in run(TOOL, "check", project, site.wheels, env=site.env, status=1).stderr.split("throughout")[1]
    run(TOOL, "relock", project, site.wheels, env=site.env)
    assert [tomlkit.parse(text).unwrap() for text in contents(project)] == [
        tomlkit.parse(text).unwrap() for text in contents(site.patched)
    ]


def test_p16_too_old_a_python_is_refused_with_both_versions(tmp_path, site):
    write(tmp_path / "pyproject.toml", '[project]\nrequires-python = ">=3.99.13"')
    said = run(TOOL, "floor", tmp_path, sys.executable, env=site.env, status=1).stderr
    assert ">=3.99.13" in said and platform.python_version() in said


def test_p17_the_driver_gets_the_locks_versions_but_for_the_listed_deviations(site, tmp_path):
    deploy = copy_of_deploy(tmp_path, megatron_lm=make_repository(tmp_path / "origin", {"pinned_megatron.py": ""}))
    folders = [tmp_path / "venv", site.patched, tmp_path / "Megatron-LM", site.wheels]
    env = {**site.env, "UV_FIND_LINKS": str(site.folder / "index")}
    run(deploy / "install-driver", sys.executable, *folders, env=env, cwd="/")
    assert sorted(path.stem for path in (tmp_path / "venv").glob("lib/*/site-packages/*.dist-info")) == [
        *("crossdock-0.1.0", "deep_ep-2.1.0+crossdock", "msgpack-0.5.0"),
        *("nvidia_resiliency_ext-0.6.0", "ray-2.49.2", "transformers-4.57.1"),
    ]
    run(tmp_path / "venv/bin/python", "-c", "import pinned_megatron, nemo_rl.distributed", cwd="/")
    assert not (tmp_path / "Megatron-LM/later").exists()


def test_p17_pins_of_another_revision_are_refused(site, tmp_path):
    deploy = copy_of_deploy(tmp_path, ray={"version": "2.54.0"})
    said = run(deploy / "nemo_project.py", "requirements", site.patched, env=site.env, status=1).stderr
    assert "pins.json has ray==2.54.0, but NeMo-RL's lock has ray==2.49.2" in said
