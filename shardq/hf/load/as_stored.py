"""What a checkpoint's own files decide about how its weights are held."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from shardq.checkpoint.packings import REREAD
from shardq.hf import tree
from shardq.hf.config import NF4Config, options_of
from shardq.hf.formats.files import stored_tensors
from shardq.hf.formats.fp8 import Float8
from shardq.hf.formats.schemes import Published, Scheme, scheme_of
from shardq.hf.load import stream
from shardq.hf.load.catalog import Catalog, Entry
from shardq.parallel import shards
from shardq.quantize import convert
from shardq.quantize.convert import Filter
from shardq.tensor.nf4 import NF4Tensor
from shardq.tensor.packing import Packing, repack_


def stored_dtype(source: str) -> torch.dtype:
    dtypes = (t.dtype for name, t in stored_tensors(source).items() if "_scale" not in name)
    return next((d for d in dtypes if d.is_floating_point and d.itemsize > 1), torch.float32)


def as_stored(
    source: str, model: nn.Module, packed_as: Scheme
) -> tuple[Filter | None, dict[str, Any]]:
    """The choice of modules, and the options, that keep a quantized checkpoint's values."""
    if isinstance(packed_as, Published) and not packed_as.has_four_bits:
        return None, {}  # FP8 is quantized like a dense checkpoint.
    catalog = Catalog(source, model, packed_as)
    packed = {name for name, entry in catalog.entries.items() if entry.parts[0].quantized}
    options = packed_as.options() if isinstance(packed_as, NF4Config) else {}
    if catalog.bnb_block_size:
        options = {"block_size": catalog.bnb_block_size, "double_quant": False}
    if not isinstance(packed_as, NF4Config):
        for module, key, name in convert.targets(model):
            entry = catalog.entries.get(name)
            # Other tools leave fused experts dense only because they cannot quantize them.
            if getattr(module, key).dim() == 3 or (entry and isinstance(entry.parts[0], Float8)):
                packed.add(name)
    modules = {name.rpartition(".")[0] for name in packed}
    # The filter is asked about a table only under quantize_embeddings.
    tables = () if options.get("quantize_embeddings") else nn.Embedding
    return (lambda module, name: name in modules or isinstance(module, tables)), options


def combined(packed_as: Scheme, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The caller's options over a quantized checkpoint's."""
    wanted = Packing.chosen_by(table=given.get("table", "nf4"))
    if wanted.table == "nf4":
        return {**stored, **given}
    if packed_as is None:  # bitsandbytes' NF4 is quantized again, with a warning as it loads.
        return given
    if isinstance(packed_as, NF4Config):
        held = [Packing.chosen_by(**options_of(packed_as))]
    else:
        held = [group.packing for group in packed_as.groups if group.packing]
    if any((p.table, p.block_size) != (wanted.table, wanted.block_size) for p in held):
        warnings.warn(
            f"table={given['table']!r} does not apply to the weights that this checkpoint holds in "
            "4 bits: they keep their own values. Load the 16-bit checkpoint to change the table.",
            stacklevel=3,
        )
    return {**stored, **given}


def source_format(source: str) -> Scheme:
    if not os.path.exists(os.path.join(source, "config.json")):
        return None
    fields, _ = PreTrainedConfig.get_config_dict(source)
    text = fields.get("text_config") or {}
    return scheme_of(fields.get("quantization_config") or text.get("quantization_config"))


def adopt_(
    model: nn.Module, catalog: Catalog, matches: Sequence[tuple[str, Entry, torch.Tensor]]
) -> None:
    """Give each packed weight the table and the direction of blocks that its stored one has."""
    for _, entry, tensor in matches:
        if (held := Packing.of(tensor)) is None:
            continue
        if stored := entry.parts[0].packing:
            stored = replace(stored, swapped=entry.transposed)
            if not stored.same_kind(held) or (held.table != "nf4" and not is_exact(entry, tensor)):
                repack_(tensor, stored)
        elif held.table != "nf4" and not entry.parts[0].quantized and not is_served(tensor):
            repack_(tensor, _usual_packing(model, held))
    vars(model)[REREAD] = partial(_reread, os.path.abspath(catalog.source))


def is_served(tensor: torch.Tensor) -> bool:
    """Whether it is packed as `table=` chooses for a server."""
    return isinstance(shard := shards.local(tensor), NF4Tensor) and bool(shard._format.served_as)


def _usual_packing(model: nn.Module, held: Packing) -> Packing:
    """For a weight that the config, but not the file, has in 4 bits."""
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    options = options_of(config) if isinstance(config, NF4Config) else {}
    return Packing.chosen_by(held.swapped, **options)


def is_exact(entry: Entry, tensor: torch.Tensor) -> bool:
    """False if `tensor` would round what is stored in 4 bits to 4 bits again."""
    if not isinstance(shard := shards.local(tensor), NF4Tensor):
        return True
    in_line = shard._swapped == entry.transposed
    fmt = shard.row_format.with_columns(tensor.shape[-2 if shard._swapped else -1])
    return all(in_line and part.fits(fmt) for part in entry.parts if part.quantized)


def is_stored(entry: Entry, tensor: torch.Tensor) -> bool:
    """Whether `tensor` takes its codes from the file."""
    return entry.parts[0].quantized and is_exact(entry, tensor)


def _reread(source: str, model: nn.Module, weights: Sequence[torch.Tensor]) -> None:
    """Fill some weights again, for `load_checkpoint`. Pickled models name this function."""
    blank = tree.blank_copy(model) if isinstance(model, PreTrainedModel) else model
    entries, wanted = Catalog(source, blank, source_format(source)).entries, set(map(id, weights))
    state = {name: t for name, t in tree.base_state(model).items() if id(t) in wanted}
    work = [piece for name, t in state.items() for piece in stream.pieces(name, entries[name], t)]
    meshes = (t.device_mesh for t in state.values() if isinstance(t, DTensor))
    stream.transfer(work, next((torch.device(mesh.device_type) for mesh in meshes), None))
