"""A model on the meta device: quantized, adapted and sharded, with no weights yet.

[Note: ranks without images] One rank's batch may hold images while another's holds none, and a
collective that only some ranks reach would hang. So towers are gathered with the root, which every
rank runs, and what they train is replicated, since replicas may lack a gradient on some ranks.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers.modeling_layers import GradientCheckpointingLayer

from shardq._compat import transformers_internals
from shardq.hf import root, sharding, towers, tree
from shardq.hf.adapters import lora_weights
from shardq.hf.load import classes, packing
from shardq.hf.optimize import split
from shardq.parallel import devices, fsdp

Filter = Callable[[nn.Module, str], bool]


def build(
    config: Any,
    *,
    auto_class: Any = None,
    vocab_size: int | None = None,
    peft_config: Any = None,
    replicate_adapter: bool = False,
    mesh: DeviceMesh | None = None,
    expert_parallel: int = 1,
    context_parallel: int = 1,
    dtype: torch.dtype | None = None,
    filter_fn: Filter | None = None,
    prepare_block: Callable[[Any], Any] | None = None,
    fsdp_options: dict[str, Any] | None = None,
    attn_implementation: str | None = None,
    new_heads: Sequence[str] = (),
    **options: Any,
) -> Any:
    """The first half of `from_pretrained`, whose arguments these are.

    The adapter's targets are taken as they are; see `targets.completed`. `new_heads` stay dense.
    """
    if peft_config is not None:
        lora_weights.check_config(peft_config)
    if fsdp_options and not dist.is_initialized():
        raise ValueError(
            f"fsdp_options ({', '.join(fsdp_options)}) need a process group. "
            "Call torch.distributed.init_process_group first, or leave them out."
        )
    model = unsharded(
        config,
        auto_class=auto_class,
        vocab_size=vocab_size,
        peft_config=peft_config,
        dtype=dtype,
        filter_fn=filter_fn,
        attn_implementation=attn_implementation,
        new_heads=new_heads,
        **options,
    )
    base = tree.base_model(model)
    aside, blocks = towers.tower_modules(base), []
    for parent, index in block_places(base):
        runs_on_text = parent[index] not in aside
        wrapper = prepare_block(parent[index]) if prepare_block else None
        if isinstance(wrapper, nn.Module):
            parent[index] = wrapper
        if runs_on_text:  # See [Note: ranks without images].
            blocks.append(parent[index])
    mesh = (mesh or default_mesh()) if dist.is_initialized() else None
    fsdp_options = {**(fsdp_options or {}), "mesh": mesh}
    if mesh is not None and base is not model and not replicate_adapter:
        _keep_adapters_whole(base, aside, fsdp_options)
    sharding.arrange(model, blocks, fsdp_options, replicate_adapter, expert_parallel)
    split.prepare_(base, mesh, context_parallel, expert_parallel)
    if isinstance(model, FSDPModule):
        _fit_methods(model, base)
        root.guard(model, base)
    base.hf_quantizer.model, base.hf_quantizer.cast_to = model, fsdp.param_dtype(fsdp_options)
    return model


def unsharded(
    config: Any,
    *,
    auto_class: Any = None,
    vocab_size: int | None = None,
    peft_config: Any = None,
    dtype: torch.dtype | None = None,
    filter_fn: Filter | None = None,
    attn_implementation: str | None = None,
    new_heads: Sequence[str] = (),
    **options: Any,
) -> Any:
    """`build` up to the adapter, which is the same with a process group and without."""
    auto_class = auto_class or classes.default_class(config, peft_config)
    base = dense_model(
        config, dtype, attn_implementation, auto_class=auto_class, vocab_size=vocab_size
    )
    trained = [*(getattr(peft_config, "modules_to_save", None) or ()), *new_heads]
    packing.quantize_blank_(base, config, filter_fn, trained, **options)
    return base if peft_config is None else lora_weights.add(base, copy.deepcopy(peft_config))


def _keep_adapters_whole(base: Any, modules: set[nn.Module], options: dict[str, Any]) -> None:
    """Leave what `modules` train out of FSDP2. See [Note: ranks without images]."""
    trained = {p for module in modules for p in module.parameters(False) if p.requires_grad}
    if trained:
        options["ignored_params"] = {*trained, *(options.get("ignored_params") or ())}
        if compute := fsdp.param_dtype(options):
            sharding.cast_trained_base_layers(base, trained, compute)


def _fit_methods(model: Any, base: Any) -> None:
    """Look after the methods of transformers that reach the weights without a forward."""
    if base is model and base.can_generate() and base.config.is_encoder_decoder:
        register_fsdp_forward_method(model, "generate")  # It runs the encoder by itself.
    if tree.ends(base):
        vars(base)["resize_token_embeddings"] = partial(_resize_sharded, base)


def _resize_sharded(
    base: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> nn.Module:
    """FSDP2 cannot give a parameter another shape."""
    embeddings, multiple = base.get_input_embeddings(), pad_to_multiple_of or 1
    now = len(next(iter(tree.base_state(embeddings).values())))
    size = -(-(new_num_tokens or now) // multiple) * multiple
    if size != now:
        raise ValueError(
            f"The embeddings are sharded, so their {now} rows cannot become {size}. "
            f"Pass vocab_size={size} to shardq.from_pretrained instead."
        )
    return embeddings


def default_mesh(device: torch.device | str | None = None) -> DeviceMesh:
    return init_device_mesh(devices.select(device).type, (dist.get_world_size(),))


def dense_model(
    config: Any,
    dtype: torch.dtype | None,
    attn_implementation: str | None = None,
    *,
    auto_class: Any = None,
    vocab_size: int | None = None,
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
        vars(part).pop("auto_map", None)  # An auto class would offer to run that remote code.
    attention = {"attn_implementation": attn_implementation} if attn_implementation else {}
    kind = auto_class or classes.default_class(config)
    model = classes.instantiate(kind, config, dtype=dtype, **attention)
    if vocab_size is not None:
        if type(vocab_size) is not int or vocab_size < 1:
            raise ValueError(f"vocab_size is {vocab_size!r}; pass a count, as len(tokenizer).")
        with torch.device("meta"):
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for pattern, kept in transformers_internals.dtype_plan(model, dtype).items():
        for name, tensor in tree.base_state(model).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model


def text_blocks(model: Any) -> list[nn.Module]:
    """The blocks that run on text alone."""
    return towers.on_text(model, [parent[index] for parent, index in block_places(model)])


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
