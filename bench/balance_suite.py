"""The round trip under skewed routing, with the default placement and with a balanced one."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from contestants import BenchError

EXPERTS = 128
RANKS = 2


@dataclass(frozen=True)
class Placements:
    """Options for `crossdock bench`, and the load of the busiest rank over the mean, with each placement."""

    default: tuple[str, ...]
    balanced: tuple[str, ...]
    default_load: float
    balanced_load: float


@contextmanager
def skewed_placements(build: Path) -> Iterator[Placements]:
    """Expert e is chosen in proportion to 1 / sqrt(e + 1), so the top one gets six times the mean."""
    with tempfile.TemporaryDirectory() as folder:
        loads, placement = Path(folder, "loads.csv"), Path(folder, "placement.json")
        loads.write_text("expert,count\n" + "".join(f"{e},{1e6 / (e + 1) ** 0.5:.0f}\n" for e in range(EXPERTS)))
        command = [str(build / "crossdock"), "balance", str(loads), f"--ranks={RANKS}", "--json", "-o", str(placement)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise BenchError(f"{' '.join(command)} exited with {result.returncode}:\n{result.stderr}")
        (layer,) = json.loads(result.stdout)["layers"]
        mean = layer["total_load"] / RANKS
        routing = ("--routing", str(loads))
        yield Placements(
            routing,
            (*routing, "--placement", str(placement)),
            layer["default_max_load"] / mean,
            layer["max_load"] / mean,
        )
