"""Runs the manual's commands, or finds them accounted for. accounts.py says how to add one."""

import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import crossdock

from . import pages
from .accounts import COMMANDS, Run, RunBy

PROGRAM = Path(crossdock.__file__).parent / "bin" / "crossdock"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="crossdock is imported from its source folder")

# Makes the samples that would go stale if they were kept.
PREPARATION = """
crossdock probe --model Qwen3-30B-A3B --tokens 1 --json > sample.json
crossdock card record --recipe recipe.yaml --report sample.json -o card.yaml
python train.py | tee first.log > second.log
"""


def account_of(command):
    for pattern, account in COMMANDS.items():
        if re.match(pattern, command.text):
            return account
    # Nothing else is run unseen, since it might install something or reach another machine.
    alone = re.fullmatch(r"crossdock (?!run )[^;&|`(]*", command.text)
    return Run() if alone else None


def shell(text, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: os.environ[name] for name in ("PYTHONPATH", "CROSSDOCK_LIBFABRIC") if name in os.environ} | {
        "PATH": os.pathsep.join([str(PROGRAM.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(folder),
        "IMAGE": "registry.example.com/image:1",
        "OMP_NUM_THREADS": "1",
        # The rest keeps launchers on loopback, and lets them run as root on few cores.
        "GLOO_SOCKET_IFNAME": "lo",
        "CROSSDOCK_IFACE": "lo",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    command = ["bash", "-e", "-o", "pipefail", "-c", text]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=300)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "samples"
    shutil.copytree(Path(__file__).with_name("files"), folder)
    shutil.copy(pages.ROOT / "tests/tools/layout/data/bridge-card.yaml", folder)
    for name in ("build", "deploy", "examples"):
        (folder / name).symlink_to(pages.ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    result = shell(PREPARATION, folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


def trouble_running(command, account, folder, variables=""):
    if account.given and not (shutil.which(account.given) or (folder / account.given).exists()):
        warnings.warn(f"{command}: not run, since there is no {account.given}", stacklevel=1)
        return None
    # A failure inside eval "$(...)" would otherwise go unnoticed.
    text = re.sub(r'^eval ("[^"]*")$', r'script=\1; eval "$script"', command.text)
    result = shell(variables + text.partition("| kubectl ")[0], folder)
    if result.returncode not in account.exits:
        return f"exits with {result.returncode}:\n{result.stdout}{result.stderr}"
    shown = ".*".join(re.escape(part) for part in " ".join(command.output.split()).split("..."))
    if command.output and not re.fullmatch(shown, " ".join(result.stdout.split())):
        return f"does not print what is shown (where ... stands for anything), but:\n{result.stdout}"
    return None


@pytest.mark.parametrize("page", [page for page in pages.PAGES if pages.commands(page)])
def test_commands_work(page, samples, tmp_path):
    folder = shutil.copytree(samples, tmp_path / "page", symlinks=True)
    troubles, variables = [], ""
    for command in pages.commands(page):
        account, trouble = account_of(command), None
        if re.fullmatch(r"\w+=([\w./:-]+|\([^()`]*\))", command.text):
            variables += command.text + "\n"
        elif account is None:
            trouble = "is neither run nor accounted for; add it to tests/python/docs/accounts.py"
        elif isinstance(account, RunBy) and not account.holds_for(command):
            trouble = f"is no longer run by {account.file}"
        elif isinstance(account, Run):
            trouble = trouble_running(command, account, folder, variables)
        if trouble:
            troubles.append(f"{command}\n  {trouble}")
    if troubles:
        pytest.fail("\n".join(troubles), pytrace=False)


@functools.cache
def help_of(*command):
    result = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    return result.stdout


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def unknown_words(text):
    """The subcommands, options, modules and make targets in `text` that do not exist."""
    unknown = []
    for match in re.finditer(r"(?<![\w.=:-])crossdock (?=([a-z][^|;&)]*?)( -- |$|[|;&)]))", text):
        command, words = [PROGRAM], match[1].split()
        while words and (listed := help_of(*command).partition("Subcommands:")[2]) and not words[0].startswith("-"):
            if not re.search(rf"^ +{re.escape(words[0])} ", listed, re.MULTILINE):
                return [words[0]]
            command.append(words.pop(0))
        unknown += sorted(options_in(" ".join(words)) - options_in(help_of(*command)))
    for module, rest in re.findall(r"-m (crossdock\.[\w.]+)(?=(.*?)(?: -- |$|[|;&)]))", text):
        unknown += sorted(options_in(rest) - options_in(help_of(sys.executable, "-m", module)))
    targets = re.findall(r"^([\w-]+):", (pages.ROOT / "Makefile").read_text(), re.MULTILINE)
    return unknown + [target for target in re.findall(r"^(?:sudo )?make ([a-z][\w-]*)", text) if target not in targets]


def test_every_option_that_the_manual_names_exists():
    excerpts = [excerpt for page in pages.PAGES for excerpt in pages.commands(page) + pages.mentions(page)]
    assert {str(excerpt): unknown for excerpt in excerpts if (unknown := unknown_words(excerpt.text))} == {}


def test_the_manual_names_every_built_in_profile():
    profiles = set(re.findall(r"(?m)^ +([\w-]+) ", help_of(PROGRAM, "env").partition("Profiles:")[2]))
    assert "roce" in profiles
    assert profiles <= {mention.text for mention in pages.mentions("docs/doctor.md")}


def test_the_checks_catch_a_faulty_page(tmp_path):
    page = """Use `crossdock card
chek`, or `make tset`.
  ```sh
  srun -N 2 crossdock run --profil x -- crossdock probe \\
      --rank 2   # --not-read
  rm -r 'a #b'
  crossdock probe --ranks 0
  ```
```console
$ crossdock --version
crossdock of old ...
```
"""
    launched, foreign, failing, stale = pages.commands("page", page)
    assert [unknown_words(mention.text) for mention in pages.mentions("page", page)] == [["chek"], ["tset"]]
    assert unknown_words(launched.text) == ["--profil", "--rank"]
    assert (foreign.line, foreign.text, account_of(foreign)) == (6, "rm -r 'a #b'", None)
    assert "exits with 64" in trouble_running(failing, account_of(failing), tmp_path)
    assert "does not print what is shown" in trouble_running(stale, account_of(stale), tmp_path)
