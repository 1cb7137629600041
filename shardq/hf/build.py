"""A model on the meta device: quantized, adapted and sharded, with no weights yet."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from peft import get_peft_model
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from shardq._compat import transformers_internals
from shardq.hf import adapters, quantizer, sharding, tree
from shardq.parallel import devices, fsdp
from shardq.quantize import convert

Filter = Callable[[nn.Module, str], bool]


def build(
    config: Any,
    *,
    peft_config: Any = None,
    replicate_adapter: bool = False,
    mesh: DeviceMesh | None = None,
    dtype: torch.dtype | None = None,
    filter_fn: Filter | None = None,
    prepare_block: Callable[[Any], Any] | None = None,
    fsdp_options: dict[str, Any] | None = None,
    attn_implementation: str | None = None,
    **options: Any,
) -> Any:
    """The first half of `from_pretrained`, whose arguments these are."""
    nf4_config = quantizer.NF4Config(**options)
    if peft_config is not None:
        adapters.check_config(peft_config)
    if fsdp_options and not dist.is_initialized():
        raise ValueError(
            f"fsdp_options ({', '.join(fsdp_options)}) need a process group. "
            "Call torch.distributed.init_process_group first, or leave them out."
        )
    base = model = dense_model(config, dtype, attn_implementation)
    chosen = filter_fn or convert.default_filter(base)
    trained = getattr(peft_config, "modules_to_save", None) or ()

    def is_frozen_choice(module: nn.Module, name: str) -> bool:
        return chosen(module, name) and not any(f"{suffix}." in f"{name}." for suffix in trained)

    convert.quantize_(base, filter_fn=is_frozen_choice, **options)
    quantizer.attach(base, nf4_config)
    if peft_config is not None:
        with torch.device("meta"):
            model = get_peft_model(base, copy.deepcopy(peft_config))

    blocks = []
    for parent, index in block_places(base):
        wrapper = prepare_block(parent[index]) if prepare_block else None
        if isinstance(wrapper, nn.Module):
            parent[index] = wrapper
        blocks.append(parent[index])
    mesh = (mesh or default_mesh()) if dist.is_initialized() else None
    fsdp_options = {**(fsdp_options or {}), "mesh": mesh}
    sharding.arrange(model, blocks, fsdp_options, replicate_adapter)
    base.hf_quantizer.model, base.hf_quantizer.cast_to = model, fsdp.param_dtype(fsdp_options)
    return model


def default_mesh(device: torch.device | str | None = None) -> DeviceMesh:
    return init_device_mesh(devices.select(device).type, (dist.get_world_size(),))


def dense_model(
    config: Any, dtype: torch.dtype | None, attn_implementation: str | None = None
) -> Any:
    """The stock model on the meta device, with the dtypes that transformers would load it in."""
    dtype = dtype or config.dtype or torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(
            f"dtype must be a floating torch.dtype such as torch.bfloat16, not {dtype!r}."
        )
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    attention = {"attn_implementation": attn_implementation} if attn_implementation else {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **attention)
    for pattern, kept in transformers_internals.dtype_plan(model, dtype).items():
        for name, tensor in tree.base_state(model).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model


def block_places(module: nn.Module, names: Any = ()) -> list[tuple[nn.ModuleList, int]]:
    """Each transformer block, as the list that holds it and its index there."""
    names = transformers_internals.block_class_names(module) or names
    places = []
    for key, child in module.named_children():
        is_block = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
        if is_block and isinstance(module, nn.ModuleList):
            places.append((module, int(key)))
        else:
            places += block_places(child, names)
    return places
