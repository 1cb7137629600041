"""Giving a model on the meta device its memory, and the buffers that no checkpoint holds."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardq._compat import torch_internals, transformers_internals
from shardq.hf import tree
from shardq.hf.adapters import lora_weights


def allocate(model: nn.Module, home: torch.device, compute: torch.device) -> None:
    """Like `to_empty`, but only for what is on the meta device, and keeping ties."""
    places = defaultdict(list)
    for module in model.modules():
        for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
            places[id(tensor)].append((module, name))
    for (module, name), *others in places.values():
        if getattr(module, name).is_meta:
            buffer = torch.empty_like(getattr(module, name), device=compute)
            for owner, key in ((module, name), *others):
                setattr(owner, key, buffer)
    if not any(parameter.is_meta for parameter in model.parameters()):
        return
    places.clear()
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            places[id(tensor)].append((module, name))

    def create(tensor: torch.Tensor) -> torch.Tensor:
        # Nothing would fetch a parameter outside FSDP2 from the host.
        device = home if isinstance(tensor, DTensor) else compute
        return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor

    torch_internals.convert_tensors(model, create)
    for (module, name), *others in places.values():
        for owner, key in others:
            setattr(owner, key, getattr(module, name))


def compute_buffers(model: nn.Module, blank: Any) -> None:
    """Set the buffers that no checkpoint holds, such as rotary frequencies, the stock way."""
    for module in blank.modules():
        for name, buffer in torch_internals.transient_buffers(module).items():
            # NaN shows up a buffer that the model's initialisation does not know.
            filler = torch.nan if buffer.is_floating_point() else 0
            setattr(module, name, torch.full_like(buffer, filler, device="cpu"))
    for parameter in blank.parameters():
        # Even on the meta device, drawing them is slow.
        transformers_internals.mark_initialised(parameter)
    blank.initialize_weights()
    for prefix, module in (*tree.base_layers(model), *lora_weights.trained_copies(model)):
        for name, buffer in torch_internals.transient_buffers(module).items():
            value = blank.get_buffer(tree.join(prefix, name))
            if value.isnan().any():
                raise ValueError(
                    f"{tree.join(prefix, name)} is not stored, and the model's _init_weights does "
                    "not set it. Load this model through transformers with shardq.NF4Config."
                )
            buffer.copy_(value)


def refuse_blank_buffers(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, buffer in torch_internals.transient_buffers(module).items():
            if buffer.is_meta:
                raise ValueError(
                    f"{tree.join(prefix, name)} is on the meta device, and no checkpoint holds a "
                    "non-persistent buffer. Give it its values before loading."
                )
