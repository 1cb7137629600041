"""Running a block. The result depends on the arguments alone, so a recomputation repeats it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardq.nn.block.context import Context, Output
from shardq.nn.block.feed_forward import mixture, mlp
from shardq.nn.block.mixers import mix
from shardq.nn.block.parts import add_then_norm, linear, norm
from shardq.nn.block.spec import Block, LayerInput, Mixture, Weights
from shardq.nn.gate import gated


def run(
    spec: Block,
    weights: Weights,
    hidden: Tensor,
    context: Context,
    by_tiles: Callable[..., Any] | None = None,
) -> Output:
    """`hidden` is (tokens, width).

    `by_tiles(function, *inputs)` runs all that follows the mixer, which takes each token alone.
    """
    normed, hidden = add_then_norm(spec.norms[0], weights, hidden)
    mixed, key, value = mix(spec.mixer, weights, normed, context)
    del normed
    finish = partial(_finish, spec, weights, context.reports_logits)
    inputs = [x for x in (hidden, mixed, context.layer_input) if x is not None]
    hidden, logits, choices = by_tiles(finish, *inputs) if by_tiles else finish(*inputs)
    return Output(hidden, key, value, logits, choices)


def _finish(
    spec: Block,
    weights: Weights,
    reports_logits: bool,
    hidden: Tensor,
    mixed: Tensor,
    embedded: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The block's output, and its router's logits and choices."""
    _, after_mixer, before_mlp, after_mlp = spec.norms
    added = norm(after_mixer, weights, linear([spec.mixer.output], weights, mixed))
    if spec.residual_scale != 1:
        added = added * spec.residual_scale
    normed, hidden = add_then_norm(before_mlp, weights, hidden, added)
    del added

    logits = choices = None
    if isinstance(spec.feed_forward, Mixture):
        added, logits, choices = mixture(spec.feed_forward, weights, normed, hidden)
    else:
        added = mlp(spec.feed_forward, weights, normed)
    hidden = hidden.add(norm(after_mlp, weights, added), alpha=spec.residual_scale)
    if spec.layer_input is not None and embedded is not None:
        hidden = hidden + _layer_input(spec.layer_input, weights, hidden, embedded)
    if spec.output_scale is not None:
        hidden = hidden * weights[spec.output_scale].to(hidden.dtype)
    return hidden, logits if reports_logits else None, choices


def _layer_input(spec: LayerInput, weights: Weights, hidden: Tensor, embedded: Tensor) -> Tensor:
    gate = linear([spec.gate], weights, hidden)
    middle = gated(torch.cat([gate, embedded.to(gate.dtype)], 1), spec.activation)
    return norm(spec.norm, weights, linear([spec.output], weights, middle))
