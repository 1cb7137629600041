"""Filling a model so that each rank reads and quantizes only its own rows."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from shardq import _world
from shardq._compat import transformers_internals
from shardq.hf import calibration, tree
from shardq.hf.adapters import lora_weights
from shardq.hf.adapters.stored_adapter import StoredAdapter
from shardq.hf.formats import files
from shardq.hf.load import hub, stream
from shardq.hf.load.allocation import allocate, compute_buffers, refuse_blank_buffers
from shardq.hf.load.as_stored import adopt_, is_stored, source_format
from shardq.hf.load.catalog import Catalog, Entry
from shardq.hf.load.matching import Match, match, report, some
from shardq.hf.optimize.experts import use_grouped_experts_
from shardq.parallel import devices, shards
from shardq.quantize import tensor_scales
from shardq.quantize.batches import Batch
from shardq.tensor.nf4 import NF4Tensor


def load_weights_(
    model: Any,
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    seed: int = 0,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
) -> Any:
    """Fill `model` from the safetensors checkpoint in a folder or on the hub, and return it.

    The model may be quantized, adapted with LoRA and sharded, in that order; if it is sharded,
    every rank must call this. Parameters on the meta device are created on `device`: by default
    the mesh's, or this rank's GPU if any. Pass `"cpu"` under `CPUOffloadPolicy`. An adapter that
    has no values yet gets its starting ones from `seed`. The other keywords are transformers'.
    """
    where = hub.HubOptions(revision, token, cache_dir, subfolder, local_files_only)
    return fill_(model, hub.fetch(source, where, collective=shards.reshard(model)), device, seed)


def fill_(
    model: Any,
    folder: str,
    device: torch.device | str | None,
    seed: int,
    amend: Callable[[dict[str, Entry]], None] = lambda _: None,
    adapter: StoredAdapter | None = None,
    batches: list[Batch] | None = None,
) -> Any:
    """`load_weights_` from a folder. `amend` may change the entries that the checkpoint offers."""
    sharded = shards.reshard(model)
    base = tree.base_model(model)
    emptied = _was_emptied(base, sharded)
    in_base = {id(p) for _, m in tree.base_layers(base) for p in m.parameters(recurse=False)}
    in_adapter = {name: p for name, p in model.named_parameters() if id(p) not in in_base}
    new_adapter = bool(in_adapter) and (emptied or any(p.is_meta for p in in_adapter.values()))
    meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    compute = torch.device(next(meshes).device_type) if sharded else None

    def matches() -> list[Match]:
        replaced, own = adapter.place(model) if adapter else ({}, [])
        catalog.entries.update(replaced)
        amend(catalog.entries)
        return match(catalog, base, new_adapter and not adapter, folder) + own

    with shards.together(sharded), torch.no_grad():
        if new_adapter:
            for config in getattr(base, "peft_config", {}).values():
                lora_weights.check_config(config)
        blank = tree.blank_copy(base) if isinstance(base, PreTrainedModel) else base
        if blank is base:
            refuse_blank_buffers(base)
        catalog = Catalog(folder, blank, source_format(folder))
        # Checked first, so that a wrong checkpoint leaves the model as it was.
        pairs = matches()
        adopt_(base, catalog, pairs)
        report(catalog, pairs)
        home = torch.device(device or compute or devices.select())
        allocate(model, home, compute or home)
        if blank is not base:
            compute_buffers(base, blank)
        filled = matches()  # Allocating may have replaced the tensors.
        stream.transfer([piece for found in filled for piece in stream.pieces(*found)], compute)
    # What the files hold in 4 bits keeps its own tensor scales.
    rounded = {name: t for name, entry, t in filled if not is_stored(entry, t)}
    tensor_scales.share_(rounded, collective=sharded)
    vars(base)[files.ORIGIN] = folder
    transformers_internals.keep_weights_unscaled(base)
    use_grouped_experts_(base)
    if batches:  # Before the adapter starts, since DoRA reads the weights.
        calibration.calibrate_(base, catalog.entries, batches, compute or home)

    if new_adapter:
        with torch.no_grad():
            done = lora_weights.start_tokens(base, trained_too=not adapter)
            done |= set() if adapter else lora_weights.initialise(base, seed)
        done |= {id(tensor) for _, _, tensor in filled}
        if left := [name for name, p in model.named_parameters() if id(p) not in done]:
            raise ValueError(
                f"No starting values are known for {some(left)}. "
                "Load the model first, then add this adapter."
            )
    return model


def _was_emptied(model: nn.Module, sharded: bool) -> bool:
    """Whether `to_empty` made the weights, and so left garbage in the adapter."""
    parts = [shards.local(p) for p in model.parameters() if not p.is_meta]
    packed = [part.packed for part in parts if isinstance(part, NF4Tensor)]
    emptied = bool(packed) and not any(rows.any() for rows in packed)
    return all(_world.gather(emptied)) if sharded else emptied
