"""What a checkpoint's own files decide about how its weights are held."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from shardq.hf.build import Filter
from shardq.hf.catalog import Catalog, saved_format
from shardq.hf.files import stored_tensors
from shardq.hf.quantizer import NF4Config, options_of
from shardq.quantize import convert


def stored_dtype(source: str) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in stored_tensors(source).values())
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


def as_stored(
    source: str, model: nn.Module, packed_as: NF4Config | None
) -> tuple[Filter, dict[str, Any]]:
    """The choice of modules, and the options, that keep a quantized checkpoint's values."""
    catalog = Catalog(source, model, packed_as)
    packed = {name for name, entry in catalog.entries.items() if entry.parts[0].quantized}
    options = options_of(packed_as) if packed_as else {}
    if catalog.bnb_block_size:
        options = {"block_size": catalog.bnb_block_size, "double_quant": False}
    if not packed_as:
        # bitsandbytes leaves fused experts dense only because it cannot quantize them.
        packed |= {n for m, key, n in convert.targets(model) if getattr(m, key).dim() == 3}
    modules = {name.rpartition(".")[0] for name in packed}
    return (lambda _, name: name in modules), options


def source_format(source: str) -> NF4Config | None:
    if not os.path.exists(os.path.join(source, "config.json")):
        return None
    fields, _ = PreTrainedConfig.get_config_dict(source)
    return saved_format(PreTrainedConfig(quantization_config=fields.get("quantization_config")))
