"""Reading linear layers, with or without PEFT's adapters, as the projections of `shardq.nn`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from shardq._compat import torch_internals
from shardq._compat.torch_internals import has_hooks
from shardq.nn.int8 import WeightPeaks
from shardq.nn.lora import Projection
from shardq.tensor.nf4 import NF4Tensor

# Up to here, inference is faster through the kernels that never write the decoded weight.
_FEW_TOKENS = 128


@dataclass
class Fused:
    """What a fused layer keeps between calls."""

    int8: bool
    peaks: dict[str, WeightPeaks] = field(default_factory=dict)  # For each of its products.

    def serves(self, module: nn.Module, input: Any) -> bool:
        if torch.compiler.is_compiling() or type(input) is not Tensor:
            return False
        if input.is_nested or input.dim() < 2 or input.is_meta or not input.numel():
            return False
        if torch.is_grad_enabled():
            return not torch_internals.transforms_active()
        return input.shape[-2] > 1 and (module.training or input.shape[:-1].numel() > _FEW_TOKENS)

    def peaks_for(self, module: nn.Module, key: str) -> WeightPeaks | None:
        """None means 16 bits, as in evaluation. A reference pass in training takes 8 too."""
        if self.int8 and (module.training or torch.is_grad_enabled()):
            return self.peaks.setdefault(key, {})
        return None


class WeightWatch:
    """Loading a state dict or merging an adapter moves the peaks that INT8 products scale by."""

    def __init__(self, model: nn.Module) -> None:
        self._linears = [module for module in model.modules() if type(module) is nn.Linear]
        self._fused = [
            vars(m)["_shardq_fused"] for m in model.modules() if "_shardq_fused" in vars(m)
        ]
        self._versions: list[tuple[int, int]] = []

    def forget_changed_weights(self) -> None:
        shards = (torch_internals.local_part(layer.weight) for layer in self._linears)
        rows = [shard._rows for shard in shards if type(shard) is NF4Tensor]
        versions = [(id(each), torch_internals.version_of(each)) for each in rows]
        if versions != self._versions:
            self._versions = versions
            for fused in self._fused:
                fused.peaks.clear()


def projections_of(layers: Sequence[Any], hooked: bool) -> list[Projection] | None:
    """None if fusing would change what a layer does. `hooked`: the layers' own hooks have run."""
    projections = []
    for layer in layers:
        if not hooked and _is_watched(layer):
            return None
        adapter: Any = ()
        if type(layer) is lora.Linear:
            adapter, layer = _active_adapter(layer), layer.base_layer
            if adapter is None or _is_watched(layer):
                return None
        if type(layer) is not nn.Linear:
            return None
        weight = layer.weight
        if type(weight) is not NF4Tensor or weight._form != "plain" or weight._window is not None:
            return None
        projections.append(Projection(weight, layer.bias, *adapter))
    return projections


def _is_watched(layer: nn.Module) -> bool:
    """Whether going around the layer's call would skip a hook, or another library's `forward`."""
    own = vars(layer)
    return has_hooks(layer) or ("forward" in own and "_shardq_fused" not in own)


def _active_adapter(layer: Any) -> tuple[Any, ...] | None:
    """Its factors and scale; nothing if it is off; None for dropout, DoRA, several adapters."""
    if layer.merged:
        return None
    downs = layer.lora_A
    active = [] if layer.disable_adapters else [n for n in layer.active_adapters if n in downs]
    if len(active) != 1:
        return None if active else ()
    (name,) = active
    down, up, dropout = downs[name], layer.lora_B[name], layer.lora_dropout[name]
    if (
        name in layer.lora_variant
        or (dropout.training and type(dropout) is not nn.Identity)
        or not (type(down) is type(up) is nn.Linear)
        or up.bias is not None
        or _is_watched(down)
        or _is_watched(up)
    ):
        return None
    factors = down.weight, up.weight
    if any(type(factor) is not nn.Parameter for factor in factors):
        return None
    return *factors, float(layer.scaling[name])
