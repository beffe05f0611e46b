"""Tokens per second of a Transformers model's `generate`, sharded and not."""

from __future__ import annotations

import tempfile
from pathlib import Path

from contestants import BenchError, cores, run_together

BASELINES = {"one_process": "one process with two threads", "two_copies": "two whole copies"}


def measure_generate(python: Path, rounds: int, smoke: bool) -> list[tuple[str, str, float, float]]:
    """Rows of measure, shape, the sharded model's tokens per second and the baseline's."""
    if not python.exists():
        raise BenchError(f"there is no {python}; run `make bench`, or give --python")
    hidden, new_tokens, batches = (64, 2, [2]) if smoke else (1024, 32, [2, 16, 64])
    command = ["taskset", "-c", ",".join(map(str, cores()[:2])), str(python)]
    command += [str(Path(__file__).with_name("generate_ranks.py")), "--batches", *map(str, batches)]
    command += ["--hidden", str(hidden), "--new-tokens", str(new_tokens), "--rounds", str(rounds)]
    job = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CROSSDOCK_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command += ["--store", f"{folder}/store"]
        rates = run_together([(command, job | {"RANK": str(rank)}) for rank in (0, 1)])
    return [
        (f"speed over {baseline}", f"{batch} prompts", rates[f"sharded_{batch}"], rates[f"{name}_{batch}"])
        for name, baseline in BASELINES.items()
        for batch in batches
    ]
