"""An adapter as the pairs of factors that llama.cpp multiplies by."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from shardq._compat import experts_internals
from shardq.hf import tree
from shardq.parallel import shards


def plain_layers(name: str, layer: Any) -> dict[str, Any] | None:
    """PEFT's layers at `name` by the key that each adapts. None unless all are plain LoRA."""
    found = {}
    while tree.is_adapted(layer):  # Those on parameters are nested.
        kind = tree.plain_class(layer)
        if kind not in (lora.Linear, lora.ParamWrapper) or layer.merged:
            return None
        if any(n in layer.lora_variant or layer.lora_B[n].bias is not None for n in _active(layer)):
            return None
        if any(_active(layer)):
            found[tree.join(name, getattr(layer, "parameter_name", "weight"))] = layer
        layer = layer.base_layer
    return found


def _active(layer: Any) -> Iterator[str]:
    return (name for name in layer.active_adapters if name in layer.lora_A)


def factors(layer: Any, is_stack: bool) -> tuple[Tensor, Tensor]:
    """A collective. The update is `up @ down`, for each expert if there are any."""
    downs, ups = [], []
    for name in _active(layer):
        down, up = (shards.whole(f[name].weight).float() for f in (layer.lora_A, layer.lora_B))
        if is_stack:
            down = down.unflatten(0, (layer.num_experts, -1))
            up = up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            if not experts_internals.has_usual_factors(layer):
                down, up = up.mT, down.mT
        downs.append(down)
        ups.append(up * layer.scaling[name])
    return torch.cat(downs, -2).cpu(), torch.cat(ups, -1).cpu()
