"""The image's other scripts, its build context, its recipe and its guide."""

import json
import re
import shutil
import tarfile

import pytest
from docker.utils.build import exclude_paths

from .project import MEGATRON_WORKER, PINS, RAY_VERSION, VLLM_WORKER, copy_of_deploy, make_repository
from .tools import DEPLOY, IMAGE, PROGRAM, RECIPE, ROOT, run, write

DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
SCRIPTS = sorted(path for path in DEPLOY.iterdir() if path.is_file() and path.read_bytes().startswith(b"#!"))
PUSH = """while [[ $1 != --metadata-file ]]; do shift; done; echo '{"containerimage.digest": "sha256:%s"}' >"$2" """
PUSH %= "0" * 64


def context_of(folder):
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line and line[0] != "#"]
    return exclude_paths(str(folder), lines)


def test_k2_secrets_logs_and_caches_stay_out_of_the_context(tmp_path):
    private = [".env", "token.txt", ".git/config", "build/crossdock", ".venv/pyvenv.cfg", "deploy/nemo-rl/.env"]
    private += [
        "deploy/nemo-rl/env_vars",
        "deploy/site.env",
        "src/run.log",
        "python/a/__pycache__/a.pyc",
        "python/a.so",
    ]
    for name in [*private, "src/a.cpp"]:
        write(tmp_path / name, "")
    assert {name for name in context_of(tmp_path) if (tmp_path / name).is_file()} == {"src/a.cpp"}


def test_p22_the_context_has_all_that_the_build_uses():
    context = context_of(ROOT)
    copied = [word for line in re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", DOCKERFILE) for word in line.split()]
    assert {word.rstrip("/") for word in copied} - {"."} <= context
    tracked = run("git", "-C", ROOT, "ls-files", "src", "tools", "cmake", "include", "python", "bench/gpu", "deploy")
    assert set(tracked.stdout.split()) <= context
    called = re.findall(r"/opt/(?:crossdock|source/deploy/nemo-rl)/([\w.-]+)", DOCKERFILE)
    assert called and all((DEPLOY / name).exists() for name in called)


def test_p22_scripts_are_committed_executable_and_run_through_a_link(tmp_path, fakes):
    listed = [line.split() for line in run("git", "-C", DEPLOY, "ls-files", "--stage").stdout.splitlines()]
    assert {fields[3] for fields in listed if fields[0] == "100755"} == {path.name for path in SCRIPTS}
    assert not [fields for fields in listed if fields[0] == "120000"]
    (tmp_path / "link").symlink_to(DEPLOY / "build-image")
    run("./link", "registry.example.com/a:1", env=fakes.add("docker", PUSH).env, cwd=tmp_path)
    assert (ROOT / ".dockerignore").samefile(fakes.calls("docker")[0][-1] + "/.dockerignore")


def test_p21_no_script_masks_a_failure_or_runs_without_its_arguments(fakes):
    for path in SCRIPTS:
        text = path.read_text()
        assert not re.search(r"\|\| *(true|:)|\| *grep -\w*q", text), path
        if path.suffix != ".py":
            assert "\nset -euo pipefail\n" in text
            assert re.search("usage|inside the image", run(path, env=fakes.env, status=None).stderr), path
    assert not re.search(r"\|\||--index-url|pip install(?!.*--no-deps)", DOCKERFILE)


def test_p18_nothing_that_is_pinned_can_move(tmp_path, fakes):
    run(DEPLOY / "pins.py", "lint", env=fakes.env)
    moving = {
        "base_image": {"image": "python:3.12-slim"},
        "efa_installer": {"version": "latest"},
        "gdrcopy": {"commit": "c91ad9f1"},
        "ray": {"version": ">=2.49"},
    }
    deploy = copy_of_deploy(tmp_path, **moving)
    write(deploy / "tools.txt", "uv\n")
    said = run(deploy / "build-image", "registry.example.com/a:1", env=fakes.add("docker").env, status=1).stderr
    assert said.count("can move") == len(moving) + 1 and said.count("not in pins.json") == 2
    assert fakes.calls() == []


def test_p20_a_changed_pin_is_no_longer_measured(tmp_path, fakes):
    deploy = copy_of_deploy(tmp_path)
    report = {"format_version": 1, "command": "train_step", "verdict": "PASS", "nodes": 2, "provider": "efa"}
    report |= {"backend": "megatron", "dispatcher": "flex deepep", "device": "cuda"}

    def pins(*words, status=0):
        return run(deploy / "pins.py", *words, env=fakes.env, status=status).stdout

    proves_less = {"verdict": "FAIL", "nodes": 1, "provider": "tcp", "dispatcher": "alltoall", "device": "cpu"}
    for key, value in proves_less.items():
        pins("record", write(tmp_path / "report.json", json.dumps(report | {key: value})), status=1)
    assert re.match("not measured: .*\npatch to nemo-rl: .*retired by", pins("status"))
    pins("record", write(tmp_path / "report.json", json.dumps(report)))
    assert pins("status").startswith("measured on ")
    write(deploy / "pins.json", (deploy / "pins.json").read_text().replace("1.48.0", "1.50.0"))
    assert pins("status").startswith("not measured: efa-installer changed after")
    write(deploy / "tools.txt", "uv==0.0.1\n")
    assert pins("status").startswith("not measured: efa-installer, tools changed after")


def test_p23_the_image_that_is_built_is_gated_pushed_and_named(fakes):
    name = IMAGE.split("@")[0]
    assert run(DEPLOY / "build-image", name, env=fakes.add("docker", PUSH).env).stdout == IMAGE + "\n"
    assert {"--push", name} <= set(fakes.calls("docker")[0])
    assert DOCKERFILE.rstrip().endswith("/verify-image")
    assert run(DEPLOY / "build-image", name, env={**fakes.env, "FAIL": "docker *"}, status=7).stdout == ""
    for moving in "registry.example.com:5000/a", "registry.example.com/a:latest":
        run(DEPLOY / "build-image", moving, env=fakes.env, status=64)


def test_the_wheel_is_built_with_kernels_or_not_at_all(fakes, tmp_path):
    run(DEPLOY / "build-wheels", ROOT, tmp_path, env=fakes.add("python3").env)
    first, second = fakes.calls("python3")
    assert "cmake.define.CROSSDOCK_CUDA=ON" in first
    assert (first[-1], second[-1]) == (str(ROOT), str(ROOT / "python/deep_ep_compat"))


@pytest.mark.parametrize("failing", ["", "apt-get remove *", "installer *"])
def test_p21_the_fabric_is_installed_or_the_build_fails(tmp_path, fakes, failing):
    deploy = copy_of_deploy(tmp_path, gdrcopy=make_repository(tmp_path / "gdrcopy", {"Makefile": ""}))
    root = tmp_path / "root"
    for name in "opt/hpcx/ompi/a", "opt/hpcx/ucx/a", "etc/ld.so.conf.d/a":
        write(root / name, "")
    with tarfile.open(tmp_path / "efa.tar.gz", "w:gz") as archive:
        archive.add(fakes.add("installer").folder / "installer", "aws-efa-installer/efa_installer.sh")
    fakes.add("curl", f'cp {tmp_path}/efa.tar.gz "${{@: -2:1}}"').add("apt-get").add("make").add("ldconfig")
    fakes.add("dpkg-query", "printf 'installed libibverbs1\\nconfig-files libmlx5-1\\ninstalled git\\n'")
    run(deploy / "install-fabric", root, env={**fakes.env, "FAIL": failing}, status=7 if failing else 0)
    assert bool(fakes.calls("ldconfig")) == (not failing)
    if not failing:
        assert fakes.calls("curl")[0][-1].endswith("/aws-efa-installer-1.48.0.tar.gz")
        assert fakes.calls("apt-get")[-1] == ["remove", "--yes", "--allow-change-held-packages", "libibverbs1"]
        assert [path.name for path in (root / "opt/hpcx").iterdir()] == ["ucx"]
        assert "/opt/amazon/efa/lib\n" in (root / "etc/ld.so.conf.d/000-efa.conf").read_text()


@pytest.fixture
def image(tmp_path, fakes):
    """The variables of an image in which NeMo-RL prints how it was started."""
    defaults = RECIPE.read_text().replace("num_nodes: 2", "num_nodes: 1").replace("\ngrpo:", "\ngrpo:\n  seed: 42")
    write(tmp_path / "rl/examples/configs/grpo_math_1B.yaml", defaults)
    show = "import sys; print('started', open(sys.argv[2]).read().strip(), sys.argv[3:])"
    write(tmp_path / "rl/examples/run_grpo.py", show)
    fakes.add("ray", 'echo "ray, version $RAY"')
    for worker in PINS["workers"]:
        fakes.add("python", 'python3 "$@"', at=tmp_path / "workers" / worker / "bin/python")
    folders = {"NEMO_RL_DIR": str(tmp_path / "rl"), "NEMO_RL_VENV_DIR": str(tmp_path / "workers")}
    return {**fakes.env, **folders, "NNODES": "2", "RAY": RAY_VERSION}


@pytest.mark.parametrize("failing", ["", "crossdock doctor *grpo", "crossdock doctor *Vllm*", "crossdock layout *"])
def test_p21_the_gate_examines_the_driver_and_every_worker(fakes, image, failing):
    fakes.add("crossdock", 'echo "[$LD_LIBRARY_PATH]"')
    env = {**image, "FAIL": failing, "LD_LIBRARY_PATH": "/image"}
    ended = run(DEPLOY / "verify-image", env=env, status=7 if failing else 0)
    if not failing:
        driver, megatron, vllm, _ = fakes.calls("crossdock")
        assert driver[:2] == ["doctor", "--image"] and MEGATRON_WORKER in megatron[5] and VLLM_WORKER in vllm[5]
        assert all(line.startswith("[/image:") for line in ended.stdout.splitlines()[:3])


def test_the_gate_refuses_a_base_that_is_not_what_the_pins_and_the_recipe_expect(tmp_path, fakes, image):
    def refusal(**variables):
        return run(DEPLOY / "verify-image", env=image | variables, status=1).stderr

    fakes.add("crossdock")
    assert f"has Ray {RAY_VERSION}, but the image has ray, version 1" in refusal(RAY=f"1{RAY_VERSION}")
    defaults = tmp_path / "rl/examples/configs/grpo_math_1B.yaml"
    write(defaults, defaults.read_text().replace("automodel_cfg", "dtensor_cfg").replace("min_lr", "last_lr"))
    assert "sets policy.automodel_cfg, policy.megatron_cfg.optimizer.min_lr, which" in refusal()
    fakes.add("python", "echo Python 3.9.0", at=tmp_path / "workers" / VLLM_WORKER / "bin/python")
    assert "has Python 3.9.0" in refusal()


def test_grpo_starts_only_on_a_sound_layout_with_its_nodes_and_weights(tmp_path, image):
    model = f"policy.model_name={write(tmp_path / 'model/config.json', '{}').parent}"
    last = run(DEPLOY / "run-grpo", model, "grpo.seed=1", env=image).stdout.splitlines()[-1]
    assert last.startswith("started ") and str(RECIPE) in last and "grpo.seed=1" in last
    larger = write(tmp_path / "larger.yaml", f"defaults: {RECIPE}\ncluster: {{num_nodes: 4}}")
    for words, status, message in [
        ([model + "-not"], 64, "there are no weights in"),
        (["--recipe", larger, model], 64, "for 4 x 8 GPUs, but the cluster has 2 x 8"),
        ([model, "policy.megatron_cfg.expert_model_parallel_size=6"], 1, "expert_grid"),
    ]:
        ended = run(DEPLOY / "run-grpo", *words, env=image, status=status)
        assert message in ended.stdout + ended.stderr and "started" not in ended.stdout
    for name, value in ("NRL_FORCE_REBUILD_VENVS", "True"), ("NRL_FORCE_REBUILD_VENVS_LIST", MEGATRON_WORKER):
        assert "get DeepEP back" in run(DEPLOY / "run-grpo", model, env=image | {name: value}, status=64).stderr
    run(DEPLOY / "run-grpo", model, env=image | {"NRL_FORCE_REBUILD_VENVS": "false"})


def layout_of(path):
    report = json.loads(run(PROGRAM, "layout", path, "--hardware", "H100", "--json").stdout)
    return [report[key] for key in ("world", "tp", "pp", "ep", "etp", "experts", "gbs", "dispatcher", "skipped")]


def test_the_recipe_spreads_its_experts_over_both_nodes():
    assert layout_of(RECIPE) == [16, 2, 1, 16, 1, 128, 512, "flex deepep", []]


def test_the_recipes_layout_owes_nothing_to_the_file_under_it(tmp_path):
    sizes = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
    megatron = {f"{size}_parallel_size": 3 for size in sizes} | {"moe_token_dispatcher_type": "allgather"}
    policy = {"model_name": "other", "train_global_batch_size": 7, "megatron_cfg": megatron | {"enabled": False}}
    defaults = write(tmp_path / "base.yaml", json.dumps({"cluster": {"num_nodes": 1}, "policy": policy}))
    merged = write(tmp_path / "merged.yaml", json.dumps({"defaults": [str(defaults), str(RECIPE)]}))
    assert layout_of(merged) == layout_of(RECIPE)


def test_p21_every_command_of_the_guide_runs(tmp_path, fakes):
    shutil.copytree(DEPLOY, tmp_path / "deploy/nemo-rl")
    fakes.add("docker", PUSH).add("sbatch", 'bash -n "${@: -1}"')
    report = {"format_version": 1, "command": "train_step", "verdict": "PASS", "nodes": 2, "provider": "efa"}
    report |= {"backend": "megatron", "dispatcher": "flex deepep", "device": "cuda"}
    fakes.add(
        "kubectl", f"case $* in *'-f -') cat ;; *--json) echo '{json.dumps(report)}' ;; get*) echo pod/head ;; esac"
    )
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text())
    ended = run("bash", "-euo", "pipefail", "-c", "\n".join(blocks), env=fakes.env, cwd=tmp_path)
    assert re.findall("(?m)^kind: (.*)", ended.stdout) == ["RayCluster", "Job", "RayCluster"]
    assert fakes.calls("sbatch")

    # What the guide runs in the cluster uses flags that exist.
    inside = [call[call.index("--") + 1 :] for call in fakes.calls("kubectl") if call[0] == "exec"]
    gates = [words[words.index("crossdock") :] for words in inside if "crossdock" in words]
    assert {words[1] for words in gates} == {"doctor", "probe"}
    for words in gates:
        flags = run(PROGRAM, words[1], "--help").stdout.split()
        assert all(word in flags for word in words if word.startswith("--"))
    assert any(MEGATRON_WORKER in word for words in inside for word in words)
