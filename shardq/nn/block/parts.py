"""A block's linear layers and norms: fused where they are frozen, and in plain torch otherwise."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.nn.block.spec import Linear, Norm, Weights
from shardq.nn.lora import Projection, project
from shardq.nn.norm import add_and_norm
from shardq.tensor.nf4 import NF4Tensor


def linear(layers: Sequence[Linear], weights: Weights, input: Tensor) -> Tensor:
    """The layers' outputs side by side, from one product if all of them are packed."""
    if all(type(weights[layer.name]) is NF4Tensor for layer in layers):
        projections = [_projection(layer, weights) for layer in layers]
        return project(input, projections, weights.get(f"{layers[0].name}.peaks"))
    if len(layers) > 1:
        return torch.cat([linear([layer], weights, input) for layer in layers], -1)
    if callable(weights[layers[0].name]):
        return weights[layers[0].name](input)
    return _dense(_projection(layers[0], weights), input)


def _projection(layer: Linear, weights: Weights) -> Projection:
    name = layer.name
    weight, bias = weights[name], weights.get(f"{name}.bias")
    if layer.adapter is None:
        return Projection(weight, bias)
    return Projection(weight, bias, weights[f"{name}.down"], weights[f"{name}.up"], *layer.adapter)


def _dense(layer: Projection, input: Tensor) -> Tensor:
    weight, bias, down, up, scale, dropout = layer
    dtype = input.dtype
    bias = None if bias is None else bias.to(dtype)
    if down is None or up is None:
        return F.linear(input, weight.to(dtype), bias)
    narrow = F.linear(F.dropout(input, dropout), down.to(dtype))
    # Added inside the product: a small update would vanish beside a result that is already rounded.
    update = F.linear(narrow, (up * scale).to(dtype), bias)
    return torch.addmm(update, input, weight.to(dtype).T)


def is_frozen(spec: Norm | None, weights: Weights) -> bool:
    """Whether a kernel may apply the norm, which gives its weight no gradient."""
    if spec is None or spec.name is None:
        return True
    return not (callable(weights[spec.name]) or weights[spec.name].requires_grad)


def add_then_norm(
    spec: Norm | None, weights: Weights, input: Tensor, addend: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `input + addend`, and that sum."""
    if spec is not None and spec.name is not None and is_frozen(spec, weights):
        return add_and_norm(input, addend, weights[spec.name], spec.epsilon, spec.offset)
    total = input if addend is None else input + addend
    if spec is None:
        return total, total
    weight = weights.get(spec.name)  # type: ignore[arg-type]
    if callable(weight):
        return weight(total), total
    normed = F.rms_norm(total.float(), total.shape[-1:], eps=spec.epsilon)
    if weight is not None:
        normed = normed * (weight.float() + spec.offset)
    return normed.to(total.dtype), total


def norm(spec: Norm | None, weights: Weights, input: Tensor) -> Tensor:
    return add_then_norm(spec, weights, input)[0]
