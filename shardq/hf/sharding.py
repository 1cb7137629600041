"""Which parts of a transformers or PEFT model are sharded, and which stay whole."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

from shardq._compat import transformers_internals
from shardq.hf import tree
from shardq.hf.adapters import late_adapters, lora_weights
from shardq.hf.optimize.experts import expert_layers, stack_names, use_grouped_experts_
from shardq.parallel import experts, fsdp, precision
from shardq.parallel.units import gather_units
from shardq.tensor.nf4 import NF4Tensor


def arrange(
    model: Any,
    blocks: list[nn.Module],
    options: dict[str, Any],
    replicate_adapter: bool,
    expert_parallel: int = 1,
) -> None:
    """Shard `model` with `fully_shard`'s `options`, if they hold a mesh and there is need."""
    base = tree.base_model(model)
    use_grouped_experts_(base, insist=expert_parallel != 1)
    stacks = {layer.experts: stack_names(layer.experts) for layer in expert_layers(base)}
    experts.check(stacks, options["mesh"], expert_parallel)
    dtype = base.config.dtype
    compute = fsdp.param_dtype(options) or dtype
    trained = [p for p in model.parameters() if p.requires_grad and base is not model]
    exact = _kept_in_float32(base, compute) if fsdp.param_dtype(options) else set()
    if replicate_adapter:
        cast_trained_base_layers(base, set(trained), compute)
    if replicate_adapter or fsdp.param_dtype(options):
        # FSDP2 also wants one dtype for all that a group trains.
        for parameter in trained:
            parameter.data = parameter.data.float()
    if options["mesh"] is None or (replicate_adapter and not fsdp.has_work(options, dtype)):
        if replicate_adapter:
            fsdp.accept_sync_switch(base)
        return

    whole = exact
    copies = [module for _, module in lora_weights.trained_copies(base)]
    if replicate_adapter:
        whole, copies = {*exact, *trained, *fsdp.small_vectors(model, options)}, []
    if expert_parallel > 1:
        whole = {*whole, *experts.spread(stacks, options, expert_parallel)}
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    if base is model:
        late_adapters.allow_copies(base)
    elif not replicate_adapter:
        late_adapters.allow_filling(model)
    # FSDP2 casts the inputs of only the first block of a unit.
    together = replicate_adapter and compute == dtype
    middle = gather_units(blocks, whole) if together else [[block] for block in blocks]
    first, last = ([[module] for module in fsdp.untied(model, some)] for some in (copies, ends))
    units = (*first, *middle, *last)
    fsdp.shard(model, units, options, whole=whole, entrances=[base.base_model])
    for block in blocks:
        if type(block).__name__.endswith("RwkvBlock"):
            block.register_forward_pre_hook(_copy_state, with_kwargs=True)
    # PEFT's generate goes around the root's forward, and so around its all-gather.
    if base is not model and hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")
        if fsdp.offloads(options):
            move = partial(_inputs_to, options["mesh"].device_type)
            base.register_forward_pre_hook(move, with_kwargs=True)


def _base_modules(base: Any) -> list[tuple[str, nn.Module]]:
    """The stock model's modules, and the copies of them that PEFT trains."""
    copies = lora_weights.trained_copies(base)
    inside = (found for name, copy in copies for found in tree.base_layers(copy, name))
    return [*tree.base_layers(base), *inside]


def _kept_in_float32(base: Any, compute: torch.dtype) -> set[nn.Parameter]:
    """What transformers would not round to `compute`. FSDP2 casts all of a group or none."""
    patterns = [p.replace("*", ".*") for p in transformers_internals.dtype_plan(base, compute)]
    return {
        parameter
        for prefix, module in _base_modules(base)
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter.dtype == torch.float32
        and not isinstance(parameter, NF4Tensor)
        and any(re.search(p, name) for p in patterns)
    }


def cast_trained_base_layers(base: Any, trained: set[nn.Parameter], dtype: torch.dtype) -> None:
    """LoRA's layers take float32 weights in any model; trained biases and copies do not."""
    if dtype == torch.float32:
        return
    trained = trained - _kept_in_float32(base, dtype)
    for _, module in _base_modules(base):
        if names := [name for name, p in module.named_parameters(recurse=False) if p in trained]:
            precision.cast_for_forward(module, names, dtype)


def _inputs_to(device: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """`generate` sends its inputs to the weights, which are on the host when offloaded."""
    return args, {k: v.to(device) if torch.is_tensor(v) else v for k, v in kwargs.items()}


def _copy_state(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """RWKV writes into its cached state, but FSDP2 makes inputs with a gradient read-only."""
    if kwargs.get("state") is None:
        return None
    return args, {**kwargs, "state": [s.clone() if s.requires_grad else s for s in kwargs["state"]]}
