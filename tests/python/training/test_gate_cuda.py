"""The train gate on GPUs."""

import pytest
import torch

from .gate import BACKENDS, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_dispatchers_give_the_same_losses(run_ranks, backend):
    nodes, common = [min(2, torch.cuda.device_count())], ["--backend", backend, "--device", "cuda"]
    flex, alltoall = (run(run_ranks, nodes, *common, "--dispatcher", name) for name in ("flex", "alltoall"))
    assert flex["verdict"] == alltoall["verdict"] != "FAIL"
    assert flex["losses"] == pytest.approx(alltoall["losses"], abs=5e-2)
