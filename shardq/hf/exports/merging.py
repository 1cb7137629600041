"""A model's weights with the adapter merged in, a layer at a time. The model stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat import torch_internals
from shardq.hf import calibration, tree
from shardq.parallel import shards
from shardq.quantize.batches import Batch
from shardq.tensor.nf4 import NF4Tensor

# Merging holds a few fp32 copies of a weight; larger weights than this are merged on the CPU.
_DEVICE_MERGE_ELEMENTS = 1 << 27


def clone(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """An unsharded copy of `module` with converted tensors. FSDP2 forbids `deepcopy`."""
    twin = object.__new__(tree.plain_class(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    vars(twin).pop("__deepcopy__", None)  # That would gather from the sharded module.
    for name, parameter in module.named_parameters(recurse=False):
        twin.register_parameter(name, nn.Parameter(convert(parameter), requires_grad=False))
    for name, child in module.named_children():
        twin.add_module(name, clone(torch_internals.unwrap(child), convert))
    return twin


def merge(name: str, layer: nn.Module, keys: Collection[str]) -> dict[str, Tensor]:
    """Have PEFT merge an fp32 copy of the unsharded `layer`, then round once."""
    dtypes = {key: tensor.dtype for key, tensor in tree.base_state(layer, name).items()}
    on_cpu = max(parameter.numel() for parameter in layer.parameters()) > _DEVICE_MERGE_ELEMENTS

    def to_fp32(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().cpu() if on_cpu else tensor.detach()
        if isinstance(tensor, NF4Tensor):
            return tensor.dequantize(torch.float32)
        return tensor.to(torch.float32, copy=True)

    dense = clone(layer, to_fp32)
    if hasattr(type(dense), "unload_and_optionally_merge_module"):
        dense = dense.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    else:
        dense.merge()
    state = tree.base_state(dense, name)
    merged = {key: t.detach().to(dtypes[key]) for key, t in state.items() if key in keys}
    for key, tensor in merged.items():
        if not tensor.isfinite().all():
            raise ValueError(
                f"{key} has NaN or infinite values once merged. "
                "Training may have diverged: export an earlier checkpoint."
            )
    return merged


def ends_differ(base: Any) -> bool:
    """Whether the adapter changes the embeddings or the head in a way that the other lacks."""
    if not any(map(tree.is_adapted, ends := tree.ends(base))):
        return False
    frozen = {id(tensor) for tensor in tree.base_state(base).values()}
    return len({frozenset(map(id, end.parameters())) - frozen for end in ends}) > 1


def decoded_on_host(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, NF4Tensor):
        return tensor.cpu()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    step = max(1, _DEVICE_MERGE_ELEMENTS * len(dense) // dense.numel())
    for rows, packed in zip(dense.split(step), tensor.split(step), strict=True):
        rows.copy_(packed.dequantize())
    return dense


def repack(base: Any, names: Collection[str], batches: list[Batch]) -> dict[str, Tensor]:
    """The packed weights `names` with the adapter merged in, on the host and sharded as before.

    A collective if `base` is sharded.
    """
    sharded, state = shards.reshard(base), tree.base_state(base)
    adapted = {
        key: (name, layer)
        for name, layer in tree.layers(base)
        if tree.is_adapted(layer)
        for key in tree.base_state(layer, name)
    }

    def read(keys: list[str]) -> dict[str, Tensor]:
        tensors = {key: shards.whole(state[key]) for key in keys if key not in adapted}
        layers = dict(adapted[key] for key in keys if key in adapted)
        gathered = {name: clone(layer, shards.whole) for name, layer in layers.items()}
        with shards.together(sharded):
            for name, layer in gathered.items():
                tensors |= merge(name, layer, keys)
        return tensors

    copies = {name: state[name].detach().to("cpu", copy=True) for name in names}
    if copies:
        device = shards.compute_device(state[next(iter(copies))])
        calibration.recode_shards_(
            base, tree.blank_copy(base), copies, read, batches, device, updating=True
        )
    return copies
