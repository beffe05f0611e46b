import sys

import pytest

from .processes import EXAMPLE

# The example is a folder of scripts, and its modules import each other by their bare names.
sys.path.append(str(EXAMPLE))


@pytest.fixture(scope="package", autouse=True)
def _environment():
    with pytest.MonkeyPatch.context() as patch:
        # Dozens of processes import Ray here, and each would compile it anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        for name in ("NNODES", "NUM_NODES", "GPUS_PER_NODE", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        yield
