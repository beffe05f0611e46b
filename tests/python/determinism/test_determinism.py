import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import crossdock

DEFAULTS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "NCCL_EP_HT_EM_AG_SCAN_MODE": "1",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
}


@pytest.fixture(autouse=True)
def untouched_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    with mock.patch.dict(os.environ):
        for name in DEFAULTS:
            os.environ.pop(name, None)
        yield
    torch.use_deterministic_algorithms(False)


def test_fills_defaults_and_sets_up_torch_once():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    assert set(crossdock.enable_determinism()) == set(DEFAULTS) - {"CUBLAS_WORKSPACE_CONFIG"}
    assert {name: os.environ[name] for name in DEFAULTS} == DEFAULTS | {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.utils.deterministic.fill_uninitialized_memory
    assert not torch.backends.cudnn.benchmark
    assert crossdock.enable_determinism() == {}


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_lists_every_violation_and_changes_nothing(kind):
    os.environ["NCCL_ALGO"] = "Tree"
    os.environb[b"NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = b"\xff"
    before = dict(os.environ)
    with pytest.raises(crossdock.InvalidArgumentError, match="4 violations") as raised:
        crossdock.enable_determinism(
            kind(tp_comm_overlap=True, moe_router_fusion=True, moe_router_aux_loss_fusion=None)
        )
    for part in ('NCCL_ALGO is "Tree"', "NVTE_ALLOW", "tp_comm_overlap", "moe_router_aux_loss_fusion"):
        assert part in str(raised.value)
    assert dict(os.environ) == before
    assert not torch.are_deterministic_algorithms_enabled()


def test_accepts_a_config_that_complies():
    assert crossdock.enable_determinism({"moe_router_fusion": True, "moe_router_aux_loss_fusion": False}) == DEFAULTS


def test_warns_when_it_comes_too_late(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(RuntimeWarning, match="NCCL_ALGO.*may have no effect"):
        crossdock.enable_determinism()
