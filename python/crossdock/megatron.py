"""Lets an unmodified Megatron-Core run on a machine that has no GPU.

Megatron puts its tensors on "the current GPU" and orders copies with streams. Its modules are given a view of `torch`
in which that device is the host and streams do nothing. All other code keeps the real `torch`.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["import_core", "run_on_cpu"]


def import_core() -> ModuleType:
    """Imports `megatron.core` with its GPT model, and without its warnings about optional packages.

    It makes up for two slips of 0.16, which have nothing to do with the device.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Megatron names it but never calls it, and PyTorch 2.16 no longer has it.
        if not hasattr(torch.jit, "script"):
            vars(torch.jit)["script"] = lambda function: function
            stack.callback(delattr, torch.jit, "script")
        core = importlib.import_module("megatron.core")
        importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    # Without Transformer Engine, the router tests a name that was never defined.
    vars(importlib.import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)
    return core


def run_on_cpu() -> bool:
    """Redirects Megatron-Core to the CPU and returns True, unless a GPU is visible: then it changes nothing.

    It imports Megatron's GPT model, and covers whatever else has been imported, so call it again after importing
    more. It turns `torch.compile` off for the process, since Megatron compiles at its first call.
    """
    if torch.cuda.is_available():
        return False
    import_core()
    torch.compiler.set_stance("force_eager")
    view = _torch_without_gpu()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = view

    # Dropout now draws from the host's generator, which Megatron's checkpoints save anyway.
    random = importlib.import_module("megatron.core.tensor_parallel.random")
    random.initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
    vars(random).update(_get_cuda_rng_state=_nothing, _set_cuda_rng_state=_nothing)
    return True


def _nothing(*_: object, **__: object) -> None:
    pass


class _Finished:
    """Both a stream and an event: on the host, work has finished when its call returns."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self) -> _Finished:
        return self


def _view(module: ModuleType, **replacements: object) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(replacements, __getattr__=lambda name: getattr(module, name))
    return view


def _on_host(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *sizes, device=None, **options: factory(
        *sizes, device=None if device == "cuda" else device, **options
    )


def _all_to_all_single(
    output: Tensor, rows: Tensor, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
) -> Any:
    """Megatron converts the sizes only as it copies them from a GPU."""
    received, sent = (n.tolist() if isinstance(n, Tensor) else n for n in (output_split_sizes, input_split_sizes))
    return dist.all_to_all_single(output, rows, received, sent, **options)


def _torch_without_gpu() -> ModuleType:
    stream = _Finished()
    cuda = _view(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        current_stream=lambda *_: stream,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=_nothing,
        Event=_Finished,
        Stream=_Finished,
    )
    distributed = _view(dist, all_to_all_single=_all_to_all_single)
    return _view(torch, cuda=cuda, distributed=distributed, ones=_on_host(torch.ones), zeros=_on_host(torch.zeros))
