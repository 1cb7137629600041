"""The part of a block that takes each token alone: a gated MLP, or a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from shardq.nn import experts as grouped
from shardq.nn.block.parts import linear, norm
from shardq.nn.block.spec import MLP, Adapter, Experts, Foreign, Mixture, Router, Weights
from shardq.nn.gate import gated
from shardq.nn.precision import autocast_off, compute_dtype


def mlp(spec: MLP | Foreign, weights: Weights, input: Tensor) -> Tensor:
    if isinstance(spec, Foreign):
        return weights[spec.name](input)
    middle = gated(linear(spec.projections, weights, input), spec.activation)
    return linear([spec.output], weights, middle)


def mixture(
    spec: Mixture, weights: Weights, input: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the router's logits and its choices."""
    shared = None if spec.shared is None else mlp(spec.shared, weights, input)
    if shared is not None and spec.shared_gate is not None:
        shared = shared * linear([spec.shared_gate], weights, input).sigmoid()
    logits, shares, choices = _route(spec.router, weights, residual if spec.norms else input)
    if shared is not None and spec.norms:
        shared = norm(spec.norms[0], weights, shared)
        input = norm(spec.norms[1], weights, residual)
    # The routed experts come last, so that recomputation can stop before their last product.
    routed = _experts(spec.experts, weights, input, choices, shares)
    if spec.norms:
        routed = norm(spec.norms[2], weights, routed)
    return routed if shared is None else routed + shared, logits, choices


def _route(spec: Router, weights: Weights, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits as transformers reports them, the chosen experts' weights, and the choices."""
    if spec.name in weights and callable(weights[spec.name]):
        return weights[spec.name](input)
    if spec.norm is not None:
        input = norm(spec.norm, weights, input) * weights[f"{spec.name}.input_scale"]
        input = input * input.shape[1] ** -0.5
    logits = linear([spec.logits], weights, input.float() if spec.groups else input)
    if spec.scoring.endswith("of chosen"):
        best, choices = logits.topk(spec.top_k, 1)
        shares = best.float().softmax(1) if "softmax" in spec.scoring else best.float().sigmoid()
        return logits, shares, choices
    scores = logits.float().softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
    with torch.no_grad():
        choices = _choose(spec, weights, scores)
    shares = scores.gather(1, choices)
    if spec.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    if spec.norm is not None:
        return scores, shares * weights[f"{spec.name}.expert_scales"][choices], choices
    return logits, shares if spec.scale == 1 else shares * spec.scale, choices


def _choose(spec: Router, weights: Weights, scores: Tensor) -> Tensor:
    if spec.groups is not None:
        count, chosen = spec.groups
        scores = scores + weights[f"{spec.name}.choice_bias"]
        if chosen < count:  # A group counts for the sum of its two best.
            by_group = scores.unflatten(1, (count, -1))
            best = by_group.topk(2, 2).values.sum(2).topk(chosen, 1).indices
            closed = scores.new_full((len(scores), count), -torch.inf).scatter_(1, best, 0)
            scores = (by_group + closed[..., None]).flatten(1)
    return scores.topk(spec.top_k, 1).indices


def _experts(
    spec: Experts, weights: Weights, input: Tensor, choices: Tensor, shares: Tensor
) -> Tensor:
    if spec.name in weights:
        return weights[spec.name](input, choices, shares.to(input.dtype))
    dtype = compute_dtype(input)
    with autocast_off(input.device.type):
        layer = stacked_experts(spec, weights, dtype)
        return grouped.mix(layer, input.to(dtype), choices, shares).to(input.dtype)


def stacked_experts(spec: Experts, weights: Weights, dtype: torch.dtype) -> grouped.Experts:
    assert spec.activation is not None
    first, last = (
        _stack(spec, f"{spec.name}.{name}", adapter, weights, dtype)
        for name, adapter in zip(("gate_up_proj", "down_proj"), spec.adapters, strict=True)
    )
    return grouped.Experts(first, spec.activation, last, "input" if spec.weighs_input else "middle")


def _stack(
    spec: Experts, name: str, adapter: Adapter | None, weights: Weights, dtype: torch.dtype
) -> grouped.Stack:
    weight, bias = weights[name], weights.get(f"{name}.bias")
    stack = grouped.Stack(weight, spec.inputs_first, None if bias is None else bias.to(dtype))
    if adapter is None:
        return stack
    # As PEFT holds them: (experts x rank, inputs) and (outputs, rank x experts).
    count = len(weight._rows)
    down = weights[f"{name}.down"].unflatten(0, (count, -1)).to(dtype)
    up = weights[f"{name}.up"].unflatten(1, (-1, count)).permute(2, 1, 0)
    up = up.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return stack._replace(down=down, up=up * adapter.scale)
