"""Writes a sharded model as an ordinary checkpoint, whose bytes do not depend on the ranks or the placement."""

from __future__ import annotations

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from crossdock.hf._checkpoint import INDEX, WEIGHTS
from crossdock.hf._families import family_of
from crossdock.hf._together import patient_ranks_of, together
from crossdock.hf.experts import ShardedExperts, exchange_of, sharded_layers
from crossdock.nn.parallel import gather_experts, require_gatherable

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *, max_shard_size: int | str = "5GB", **others: object
) -> None:
    """Collective. The exchange's rank 0 writes, and holds about one file and one layer's experts at a time.

    An earlier checkpoint in the folder is replaced only once the new one is complete.
    """
    exchange = exchange_of(model)
    exchange.barrier()  # Names the missing ranks if only one saves, as is usual without sharding.
    ranks, writes = patient_ranks_of(exchange.group), exchange.rank == 0
    with ExitStack() as cleanup:
        with together(ranks, "save_pretrained", "give all ranks the same arguments") as facts:
            if unknown := [name for name, value in others.items() if (name, value) != ("safe_serialization", True)]:
                raise ValueError(f"{unknown[0]} is not an option of a sharded model; give only max_shard_size")
            require_gatherable(sharded_layers(model)[0])
            files = _plan(model, max_shard_size)
            facts["max_shard_size"] = str(max_shard_size)
            if writes:
                folder = Path(save_directory)
                folder.mkdir(parents=True, exist_ok=True)
                draft = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder)))
                _write_configs(model, draft)

        file_of: dict[str, str] = {}
        total_size = 0
        for file, names in files.items():
            tensors: dict[str, Tensor] = {}
            for name in names:
                stored = _stored(model, name)
                with together(ranks, "save_pretrained"):  # The writer is the first to run out of memory.
                    if writes:
                        tensors.update((key, tensor.to("cpu", copy=True).contiguous()) for key, tensor in stored)
            with together(ranks, "save_pretrained"):
                if writes:
                    save_file(tensors, draft / file, metadata={"format": "pt"})
            file_of.update(dict.fromkeys(tensors, file))
            total_size += sum(tensor.nbytes for tensor in tensors.values())

        with together(ranks, "save_pretrained"):
            if writes:
                if len(files) > 1:
                    index = {"metadata": {"total_size": total_size}, "weight_map": file_of}
                    (draft / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
                _publish(draft, folder)
                cleanup.close()


def _plan(model: Any, max_shard_size: int | str) -> dict[str, list[str]]:
    """The parameters of each file. Tied ones are stored once, under their first name."""
    sizes = {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, ShardedExperts):
            sizes[name] = owner.exchange.num_experts * parameter.shape[1:].numel() * parameter.element_size()
        else:
            sizes[name] = parameter.nbytes
    files: dict[str, list[str]] = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=max_shard_size
    ).filename_to_tensors
    return files


def _stored(model: Any, name: str) -> Iterable[tuple[str, Tensor]]:
    """One parameter as published checkpoints have it. Collective if it holds experts."""
    family, owner = family_of(model.config), model.get_submodule(name.rpartition(".")[0])
    tensor = model.get_parameter(name).detach()
    if isinstance(owner, ShardedExperts):
        tensor = gather_experts(tensor, owner)
        if family.matrices:
            return family.split(name, tensor, range(len(tensor)))
    return [(family.stored_name(name), tensor)]


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _publish(draft: Path, folder: Path) -> None:
    """Readers start from the index or the single file. These go first and come last, so none finds a mix of both."""
    for name in (INDEX, WEIGHTS, *filter(_SHARD.fullmatch, os.listdir(folder))):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(os.listdir(draft), key=lambda name: name in (INDEX, WEIGHTS)):
        (draft / name).replace(folder / name)
