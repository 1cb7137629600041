"""A block's products with its packed weights, prepared once for all the tokens of a call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.kernels import ops
from shardq.kernels.generation import kernels_for
from shardq.nn.block.feed_forward import stacked_experts
from shardq.nn.block.spec import MLP, Attention, Block, Experts, Linear, Weights, products_of
from shardq.nn.experts import mix
from shardq.nn.lora import Joined, Projection, joined_bias, project
from shardq.nn.precision import autocast_off
from shardq.tensor.nf4 import NF4Tensor

# What a block holds for the call. "decoded": 16-bit weights with the adapters merged in, just as a
# training step multiplies by. "joined": one copy of the packed rows of layers that share an input.
Copies = Literal["decoded", "joined", "none"]


def _groups(spec: Block, weights: Weights) -> Iterator[tuple[Linear, ...]]:
    """The packed layers, together where the block takes their outputs as one."""
    shared = getattr(spec.feed_forward, "shared", None)
    parts = (spec.mixer, spec.feed_forward, shared)
    joinable = [part.projections for part in parts if isinstance(part, Attention | MLP)]
    for layers in products_of(spec):
        packed = [layer for layer in layers if type(weights[layer.name]) is NF4Tensor]
        formats = {ops.layout_of(weights[layer.name]._format) for layer in packed}
        if tuple(packed) in joinable and len(formats) == 1:
            yield layers
        else:
            yield from ((layer,) for layer in packed)


def bytes_of(spec: Block, weights: Weights, copies: Copies, dtype: torch.dtype) -> int:
    groups = list(_groups(spec, weights))
    factors = (w for name, w in weights.items() if name.endswith((".down", ".up")))
    size = sum(factor.numel() for factor in factors) * dtype.itemsize
    if copies == "decoded":
        return (
            size + sum(x.inputs * x.outputs for layers in groups for x in layers) * dtype.itemsize
        )
    joined = (layer for layers in groups if len(layers) > 1 for layer in layers)
    return size + sum(weights[layer.name]._rows.numel() for layer in joined)


def prepared(spec: Block, weights: Weights, copies: Copies, like: Tensor) -> tuple[Block, Weights]:
    """The same block, with a function for each product. `like` has its dtype and device."""
    weights, renamed = dict(weights), {}
    for group in list(_groups(spec, weights)):
        for layers in [(layer,) for layer in group] if copies == "none" else [group]:
            joined = Joined([_projection(layer, weights) for layer in layers], None)
            with autocast_off(like.device.type):
                weights[layers[0].name] = _product(joined, copies, like)
            renamed[layers] = (Linear(layers[0].name, layers[0].inputs, joined.outputs),)
    if copies != "none" and (experts := _own_experts(spec, weights)):
        layer = stacked_experts(experts, weights, like.dtype)
        weights[experts.name] = partial(_mix, layer, like.dtype)
    return _replaced(spec, renamed), weights


def _own_experts(spec: Block, weights: Weights) -> Experts | None:
    experts = getattr(spec.feed_forward, "experts", None)
    return None if experts is None or experts.name in weights else experts


def _mix(layer: Any, dtype: torch.dtype, input: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    with autocast_off(input.device.type):
        return mix(layer, input.to(dtype), choices, shares).to(input.dtype)


def _replaced(part: Any, renamed: dict[Any, Any]) -> Any:
    if type(part) is tuple:
        return renamed.get(part, part) if len(part) > 1 else part
    return type(part)(*(_replaced(x, renamed) for x in part)) if isinstance(part, tuple) else part


def _projection(layer: Linear, weights: Weights) -> Projection:
    found = (weights.get(layer.name + suffix) for suffix in ("", ".bias", ".down", ".up"))
    return Projection(*found, layer.adapter.scale if layer.adapter else 1.0)  # type: ignore[call-arg,arg-type]


def _product(joined: Joined, copies: Copies, like: Tensor) -> Any:
    projections, bias = joined.projections, joined_bias(joined.projections, like)
    if copies == "decoded":
        return partial(_dense_product, joined.merged_weight(like), bias)
    rows = [projection.weight._rows for projection in projections]
    factors = joined.joined_factors(like) if joined.adapted else None
    packed = torch.cat(rows) if len(rows) > 1 else rows[0]
    return partial(_packed_product, projections, packed, factors, bias, like.dtype)


def _dense_product(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return F.linear(input.to(weight.dtype), weight, bias)


def _packed_product(
    projections: Sequence[Projection],
    packed: Tensor,
    factors: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    input: Tensor,
) -> Tensor:
    input, fmt = input.to(dtype), projections[0].weight._format
    if len(input) > ops.MOST_FUSED_TOKENS:
        return project(input, projections)
    with autocast_off(input.device.type):
        if factors is None:
            return ops.linear(input, packed, fmt, bias, False)
        return kernels_for(input).adapted_linear(input, packed, fmt, bias, *factors)
