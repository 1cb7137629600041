"""Fusing each linear layer with its adapter, for the blocks that transformers runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from shardq._compat import torch_internals
from shardq.hf.families.layers import adapter_of, interference, is_plain_matrix
from shardq.hf.optimize.calls import has_stock_forward, replace_forward
from shardq.nn import int8
from shardq.nn.lora import Projection, project
from shardq.nn.precision import compute_dtype
from shardq.tensor.nf4 import NF4Tensor

# Up to here, inference is faster through the kernels that never write the decoded weight.
_FEW_TOKENS = 128


@dataclass
class Products:
    """How a model multiplies by its frozen weights. All its layers share this."""

    int8: bool
    # Lets a pass with no gradients round as a training pass does, in evaluation mode too.
    as_in_training: bool = False
    peaks: dict[Hashable, Tensor] = field(default_factory=dict)

    def is_training(self, module: nn.Module) -> bool:
        return module.training or self.as_in_training or torch.is_grad_enabled()

    def peaks_for(self, key: Hashable, weights: Sequence[Any], input: Tensor) -> Tensor | None:
        """For the product that `key` names. None if INT8 does not take these shapes."""
        key = key, len(weights), compute_dtype(input), input.device
        if key not in self.peaks and int8.fits(weights):
            with torch.inference_mode(False), torch.autocast(input.device.type, enabled=False):
                self.peaks[key] = int8.measure(weights, key[2])
        return self.peaks.get(key)


class WeightWatch:
    """Loading a state dict or merging an adapter moves the peaks that INT8 products scale by."""

    def __init__(self, model: nn.Module, products: Products) -> None:
        self._linears = [module for module in model.modules() if type(module) is nn.Linear]
        self._products = products
        self._versions: list[tuple[int, int]] = []

    def forget_changed_weights(self) -> None:
        shards = (torch_internals.local_part(layer.weight) for layer in self._linears)
        rows = [shard._rows for shard in shards if type(shard) is NF4Tensor]
        versions = [(id(each), torch_internals.version_of(each)) for each in rows]
        if versions != self._versions:
            self._versions = versions
            self._products.peaks.clear()


def _serves(layer: Any, products: Products, input: Any) -> bool:
    if torch.compiler.is_compiling() or type(input) is not Tensor:
        return False
    if input.is_nested or input.dim() < 2 or input.is_meta or not input.numel():
        return False
    if torch.is_grad_enabled():
        return not torch_internals.transforms_active()
    many = products.is_training(layer) or input.shape[:-1].numel() > _FEW_TOKENS
    return many and input.shape[-2] > 1


def _projection(layer: Any, products: Products) -> Projection | None:
    """None if fusing would change what the layer does, or gain nothing."""
    adapter: Any = None
    if type(layer) is lora.Linear:
        adapter, layer = adapter_of(layer, is_running=True), layer.base_layer
        if isinstance(adapter, str) or type(layer) is not nn.Linear or interference(layer):
            return None
    elif not products.int8:  # In 16 bits the stock layer is as fast.
        return None
    if type(layer.weight) is not NF4Tensor or not is_plain_matrix(layer.weight):
        return None
    if adapter is None:
        return Projection(layer.weight, layer.bias)
    if any(type(factor) is not nn.Parameter for factor in adapter[1:]):
        return None
    return Projection(layer.weight, layer.bias, *adapter[1:], *adapter[0])


def _forward(layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    products, name = layer._shardq_products
    serves = not (args or kwargs) and _serves(layer, products, input)
    if not serves or (projection := _projection(layer, products)) is None:
        return type(layer).forward(layer, input, *args, **kwargs)
    in_int8 = products.int8 and products.is_training(layer)
    peaks = products.peaks_for(name, [projection.weight], input) if in_int8 else None
    return project(input, [projection], peaks)


def fuse_linears_(model: nn.Module, products: Products) -> None:
    """But none whose `forward` another library has replaced."""
    layer: Any
    for name, layer in model.named_modules():
        packed = type(layer) is nn.Linear and isinstance(
            torch_internals.local_part(layer.weight), NF4Tensor
        )
        if (packed or type(layer) is lora.Linear) and has_stock_forward(layer):
            replace_forward(layer, _forward)
        elif "_shardq_products" not in vars(layer):
            continue
        layer._shardq_products = products, name
