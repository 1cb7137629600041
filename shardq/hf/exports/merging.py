"""A model's weights with the adapter merged in, a layer at a time. The model stays as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat import torch_internals
from shardq.hf import tree
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

# Gives the dense weight that stands in for a packed one, by its key.
Source = Callable[[str, NF4Tensor], Tensor]

# Merging holds a few fp32 copies of a weight; larger weights than this are merged on the CPU.
_DEVICE_MERGE_ELEMENTS = 1 << 27


def clone(
    module: nn.Module, convert: Callable[[Tensor], Tensor], copies: dict[int, Any] | None = None
) -> Any:
    """An unsharded copy of `module` with converted parameters. FSDP2 forbids `deepcopy`.

    `copies` is `deepcopy`'s memo: what is shared stays so.
    """
    copies = {} if copies is None else copies
    if id(module) in copies:
        return copies[id(module)]
    kind = tree.plain_class(module)
    twin = copies[id(module)] = object.__new__(kind)
    for key, value in vars(module).items():
        # Methods that were replaced on `module` would act on it, and not on the copy.
        if key != "__deepcopy__" and not (callable(value) and hasattr(kind, key)):
            vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if id(parameter) not in copies:
            copies[id(parameter)] = nn.Parameter(convert(parameter), requires_grad=False)
        torch_internals.parameters_of(twin)[name] = copies[id(parameter)]
    children = torch_internals.children_of(twin)
    for name, child in children.items():
        if child is not None:
            children[name] = clone(torch_internals.unwrap(child), convert, copies)
    return twin


def merge(
    name: str, layer: nn.Module, keys: Collection[str], source: Source | None = None
) -> dict[str, Tensor]:
    """Have PEFT merge an fp32 copy of the unsharded `layer`, then round once."""
    before = tree.base_state(layer, name)
    dtypes = {key: tensor.dtype for key, tensor in before.items()}
    key_of = {id(tensor): key for key, tensor in before.items()}
    on_cpu = max(parameter.numel() for parameter in layer.parameters()) > _DEVICE_MERGE_ELEMENTS

    def to_fp32(tensor: Tensor) -> Tensor:
        if source and isinstance(tensor, NF4Tensor) and id(tensor) in key_of:
            stored = source(key_of[id(tensor)], tensor)
            return stored.to("cpu" if on_cpu else tensor.device, torch.float32, copy=True)
        tensor = tensor.detach().cpu() if on_cpu else tensor.detach()
        if isinstance(tensor, NF4Tensor):
            return tensor.dequantize(torch.float32)
        return tensor.to(torch.float32, copy=True)

    dense = clone(layer, to_fp32)
    for module in dense.modules():  # Some methods keep fixed factors in buffers.
        for key, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, key, to_fp32(buffer))
            elif on_cpu:
                setattr(module, key, buffer.cpu())
    try:
        if hasattr(type(dense), "unload_and_optionally_merge_module"):
            dense = dense.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
        else:
            dense.merge()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"PEFT cannot merge the adapter into {name} ({error!r}). Use format='adapter'."
        ) from error
    state = tree.base_state(dense, name)
    if added := sorted(state.keys() - dtypes.keys()):
        raise ValueError(
            f"Merging would add {added[0]}, which the stock model has no place for. "
            "Use format='adapter'."
        )
    merged = {key: t.detach().to(dtypes[key]) for key, t in state.items() if key in keys}
    for key, tensor in merged.items():
        if not tensor.isfinite().all():
            raise ValueError(
                f"{key} has NaN or infinite values once merged. "
                "Training may have diverged: export an earlier checkpoint."
            )
    return merged


def gathered(
    base: Any,
    merge: bool,
    untie: bool,
    replaced: dict[str, torch.Tensor] | None = None,
    source: Source | None = None,
) -> Iterator[tuple[str, Callable[[], dict[str, torch.Tensor]]]]:
    """Gather each layer in turn; yield its name, and what makes its tensors with no collective.

    `replaced` are taken as they are. `source` stands in for all other packed weights.
    """
    seen: set[int] = set()
    replaced, configs = replaced or {}, getattr(base, "peft_config", {}).values()
    # The blocks that LoRA repeats share their weights in memory, but not in the stock model.
    repeats = any(getattr(config, "layer_replication", None) for config in configs)
    for name, layer in tree.layers(base) if merge else tree.base_layers(base):
        if adapted := tree.is_adapted(layer):
            state = tree.base_state(layer, name)
        else:
            state = {tree.join(name, key): t for key, t in tree.own_state(layer).items()}
        # Tied layers, also with a tied adapter, have the same values, which are written once.
        again = untie or (repeats and tree.block_of(name))
        state = {key: tensor for key, tensor in state.items() if again or id(tensor) not in seen}
        seen.update(map(id, state.values()))
        to_merge = [key for key in state if adapted and key not in replaced]
        whole = {k: shards.whole(replaced.get(k, t)) for k, t in state.items() if k not in to_merge}
        if whole or to_merge:
            copied = clone(layer, shards.whole) if to_merge else None
            yield name, partial(_make, whole, name, copied, to_merge, source, replaced)


def _make(
    others: dict[str, Tensor],
    name: str,
    layer: nn.Module | None,
    keys: list[str],
    source: Source | None,
    replaced: Collection[str],
) -> dict[str, Tensor]:
    made = {
        key: source(key, t) if source and isinstance(t, NF4Tensor) and key not in replaced else t
        for key, t in others.items()
    }
    return made if layer is None else made | merge(name, layer, keys, source)


def ends_differ(base: Any) -> bool:
    """Whether the adapter changes the embeddings or the head in a way that the other lacks."""
    if not any(map(tree.is_adapted, ends := tree.ends(base))):
        return False
    frozen = {id(tensor) for tensor in tree.base_state(base).values()}
    return len({frozenset(map(id, end.parameters())) - frozen for end in ends}) > 1


def decoded(tensor: Tensor) -> Tensor:
    return tensor.dequantize().contiguous() if isinstance(tensor, NF4Tensor) else tensor


def decoded_on_host(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, NF4Tensor):
        return tensor.to("cpu", copy=True)  # safetensors refuses tensors that share memory.
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    step = max(1, _DEVICE_MERGE_ELEMENTS * len(dense) // dense.numel())
    for rows, packed in zip(dense.split(step), tensor.split(step), strict=True):
        rows.copy_(packed.dequantize())
    return dense
