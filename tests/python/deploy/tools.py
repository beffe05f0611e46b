"""What these tests share: the program, stand-ins for other programs, and wheels made on the spot."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[3]
DEPLOY = ROOT / "deploy/nemo-rl"
RECIPE = DEPLOY / "grpo-qwen3-30b-a3b-2n8g.yaml"
BIN = Path(sys.executable).parent
IMAGE = "registry.example.com/nemo-rl:1.0.0@sha256:" + "0" * 64

_found = shutil.which("crossdock", path=os.pathsep.join([os.environ["PATH"], str(BIN)]))
# The installed command is a Python script that starts the program, which would cost each test a start of Python.
_inner = [Path(folder, "crossdock/bin/crossdock") for folder in sys.path]
PROGRAM = _found if Path(_found).read_bytes()[:2] != b"#!" else str(next(path for path in _inner if path.exists()))


def run(*words, env=None, cwd=None, status=0):
    """With only the variables given. A `status` of None takes any."""
    bytecode = {name: value for name, value in os.environ.items() if name == "PYTHONPYCACHEPREFIX"}
    env = {"PATH": "/usr/bin:/bin", **bytecode, **(env or {})}
    ended = subprocess.run(
        [str(word) for word in words], env=env, cwd=cwd, input="", capture_output=True, text=True, timeout=300
    )
    assert status is None or ended.returncode == status, f"{ended.returncode}\n{ended.stdout}\n{ended.stderr}"
    return ended


def manifest(kind, *words, **options):
    return yaml.safe_load(run(PROGRAM, "manifest", kind, "--image", IMAGE, *words, **options).stdout)


def refusal(*words):
    ended = run(PROGRAM, *words, status=64)
    assert "apiVersion" not in ended.stdout and "SBATCH" not in ended.stdout
    return ended.stderr


def findings(*words, status, **options):
    report = json.loads(run(PROGRAM, "doctor", "--json", *words, status=status, **options).stdout)
    return report, [f"{each['check']}: {each['message']}" for each in report["findings"] if each["severity"] == "error"]


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


class Fakes:
    """A folder of programs, first on the PATH, that record their calls. The one that FAIL names exits with 7."""

    def __init__(self, folder):
        self.folder = folder
        self.log = write(folder / "calls", "")
        (folder / "crossdock").symlink_to(PROGRAM)
        self.env = {"PATH": f"{folder}:{BIN}:/usr/bin:/bin"}

    def add(self, name, body="", at=None):
        path = at or self.folder / name
        path.unlink(missing_ok=True)
        record = f"printf '%s\\0' {name} \"$@\" $'\\1' >>{shlex.quote(str(self.log))}"
        write(path, f'#!/bin/bash\n{record}\n[[ "{name} $*" != ${{FAIL:-}} ]] || exit 7\n{body}\n', 0o755)
        return self

    def calls(self, name=None):
        calls = [call.split("\0") for call in self.log.read_bytes().decode().split("\0\1\0")[:-1]]
        return calls if name is None else [call[1:] for call in calls if call[0] == name]


def make_wheel(folder, name, version, files, requires=(), tag="py3-none-any"):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requires), ""]),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{each},,\n" for each in [*files, record])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        for each, content in files.items():
            wheel.writestr(each, content)
    return folder / f"{stem}-{tag}.whl"
