"""What becomes of each command and snippet in the manual.

A page's `crossdock` commands are run in order, in a copy of files/, and must exit with 0. Variables that the page
sets carry over, and what is piped to kubectl is made but not sent. Its Python snippets are run in order on two ranks.
Neither needs an entry here. Any other command does: patterns match from the command's start, and the first that
matches counts.
"""

from dataclasses import dataclass

from .pages import ROOT


@dataclass(frozen=True)
class Run:
    """It is run here too. It must reach nothing but loopback."""

    exits: tuple[int, ...] = (0,)
    #: A program without which it is left out, with a warning.
    given: str | None = None


@dataclass(frozen=True)
class RunBy:
    """Another test or a stage of CI runs it: `file` must contain `text`, by default the command itself."""

    file: str
    text: str | None = None

    def holds_for(self, excerpt):
        return (self.text or excerpt.text) in (ROOT / self.file).read_text()


@dataclass(frozen=True)
class Needs:
    """It cannot run without this. Its options are still checked."""

    what: str


_GATE = "tests/python/training/test_gate.py"
_RAY = "tests/python/ray_jobs/"
_BASELINE = "build/bench/crossdock-bench-baseline"

COMMANDS = {
    r".*gpu-01": Needs("several machines"),
    r"(srun|sbatch) ": Needs("Slurm"),
    r"(kubectl |on_head)": Needs("Kubernetes"),
    r"\w+=\$\(deploy/nemo-rl/build-image ": Needs("a Docker engine"),
    r"deploy/nemo-rl/pins.py record": Needs("the report of a gate that passed on GPUs"),
    r"build/gpu-kit/run": Needs("a GPU"),
    r"make gpu-kit": RunBy(".ci/run", "tests/cuda/kit/check"),
    r"CROSSDOCK_VLLM=1 .*vllm serve ": Needs("vLLM's CPU build"),
    r"python .*--address auto": Needs("a Ray cluster"),
    # The verdict depends on the machine, but the command must reach one.
    r"crossdock doctor": Run(exits=(0, 1, 2)),
    r"crossdock compare first.jsonl": Run(exits=(1,)),
    # The probe before it ran on one machine's CPUs, unless this one has GPUs.
    r"crossdock card check card.yaml": Run(exits=(0, 2)),
    r"crossdock run .*-- torchrun train.py": Run(),
    r"crossdock manifest ": Run(),
    r'eval "\$\(crossdock env ': Run(),
    r"CROSSDOCK_TRACE=traces crossdock probe": Run(),
    r"jq ": Run(given="jq"),
    r"torchrun --nproc-per-node 2 examples/quickstart.py": Run(),
    r"mpirun -n 2 .*mpi.json$": Run(given=_BASELINE),
    r"mpirun -np 8 crossdock": Run(given="mpirun"),
    r"make (demo|test)$": RunBy(".ci/run"),
    r"make soak": RunBy("tests/soak/CMakeLists.txt", "add_test"),
    r"make fuzz": RunBy("tests/fuzz/CMakeLists.txt", "add_test"),
    r"(make bench( |$)|bench/run.py)": RunBy(".ci/run", "bench/run.py --smoke"),
    r"scripts/install-packages": RunBy(".ci/run", "scripts/install-packages build"),
    r"python3 -m venv ": RunBy("scripts/python-env", "-m venv"),
    r"pip install '?\.": RunBy("scripts/test-wheel", "git+file://$root"),
    r"cmake --install": RunBy("tests/package/run", '--install "$build" --prefix'),
    r"(?s)for run in .*--deterministic": RunBy(_GATE, "def test_two_long_deterministic_runs_agree"),
    r"torchrun .*-m crossdock.train_step --tiny": RunBy(_GATE, "def test_under_torchrun"),
    r"torchrun .* examples/transformers_moe.py": RunBy("tests/python/hf/test_trainer.py", "transformers_moe.py"),
    r"python -m crossdock.ray_launch ": RunBy(_RAY + "test_launch.py", "def test_the_probe_passes"),
    r"python examples/grpo/train.py$": RunBy(_RAY + "test_grpo_example.py", "def test_a_short_run_on_a_local_ray"),
}

#: By a piece of their text.
SNIPPETS = {
    'dist.init_process_group("gloo")': RunBy("examples/quickstart.py"),
}
