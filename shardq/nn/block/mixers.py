"""The part of a block in which tokens see each other: attention, or the gated delta rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.kernels.step.reference import Heads
from shardq.nn.attention import Scores, attend
from shardq.nn.block.context import Context, Sequences
from shardq.nn.block.parts import is_frozen, linear, norm
from shardq.nn.block.spec import Attention, DeltaRule, LatentAttention, Norm, Weights
from shardq.nn.delta_rule import causal_convolution, gated_delta_rule
from shardq.nn.head_groups import in_groups
from shardq.nn.heads import split_heads
from shardq.nn.samples import Samples

# The input of the output projection, and the keys and values if later blocks share them.
Mixed = tuple[Tensor, Tensor | None, Tensor | None]
# What the delta rule adds to a head's sum of squares.
_L2_EPSILON = 1e-6


class Whole(NamedTuple):
    """`Sequences` whose tokens are all in the batch."""

    samples: Samples

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        def some_heads(query: Tensor, *others: Tensor) -> Tensor:
            *sink, key, value = others
            return attend(query, key, value, self.samples, scores, *(row[0] for row in sink))

        return in_groups(
            some_heads, [query] if sinks is None else [query, sinks[None]], [key, value]
        )

    def convolve(self, input: Tensor, weight: Tensor) -> Tensor:
        return causal_convolution(input, weight, self.samples)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        def some_heads(*heads: Tensor) -> Tensor:
            value, log_decay, strength, query, key = heads
            return gated_delta_rule(query, key, value, log_decay, strength, self.samples)

        return in_groups(some_heads, [value, log_decay, strength], [query, key])


def _sequences(context: Context) -> Sequences:
    return Whole(context.samples) if isinstance(context.samples, Samples) else context.samples


def mix(
    spec: Attention | LatentAttention | DeltaRule, weights: Weights, input: Tensor, context: Context
) -> Mixed:
    key = value = None
    if isinstance(spec, Attention):
        mixed, key, value = _attention(spec, weights, input, context)
    elif isinstance(spec, LatentAttention):
        mixed = _latent_attention(spec, weights, input, context)
    else:
        mixed = _delta_rule(spec, weights, input, context)
    mixed = mixed.flatten(1)
    if context.attending is not None:
        mixed = mixed * context.attending
    return mixed, key, value


def _normed_heads(
    joined: Tensor,
    parts: Sequence[tuple[Heads, Norm | None]],
    weights: Weights,
    context: Context,
    span_heads: bool,
) -> Sequence[Tensor]:
    """Each part of `joined` as (tokens, heads, size), normed and then rotated."""
    angles = context.cos, context.sin
    if not span_heads and all(is_frozen(spec, weights) for _, spec in parts):
        layouts = [
            heads if spec is None else heads._replace(norm=(spec.epsilon, spec.offset))
            for heads, spec in parts
        ]
        scales = [weights[spec.name] if spec and spec.name else None for _, spec in parts]
        return split_heads(joined, layouts, scales, *angles)
    results = []
    plain = split_heads(joined, [heads._replace(rotary=None) for heads, _ in parts])
    for (heads, spec), part in zip(parts, plain, strict=True):
        part = norm(spec, weights, part.flatten(1) if span_heads else part).view_as(part)
        if heads.rotary:
            compact = heads._replace(start=0, stride=heads.size)
            (part,) = split_heads(part.flatten(1), [compact], [None], *angles)
        results.append(part)
    return results


def _attention(spec: Attention, weights: Weights, input: Tensor, context: Context) -> Mixed:
    size, step = spec.head_size, spec.head_size * (1 + spec.gated)
    parts = [(Heads(0, spec.heads, size, step, spec.rotary), spec.query_norm)]
    if spec.shared != "reads":
        keys = Heads(spec.heads * step, spec.key_heads, size, size)
        values_at = keys.start + (0 if spec.values_are_keys else spec.key_heads * size)
        parts.append((keys._replace(rotary=spec.rotary), spec.key_norm))
        parts.append((keys._replace(start=values_at), spec.value_norm))
    if spec.gated:
        parts.append((Heads(size, spec.heads, size, step), None))
    joined = linear(spec.projections, weights, input)
    query, *rest = _normed_heads(joined, parts, weights, context, spec.norms_span_heads)
    del joined
    key, value = (context.key, context.value) if spec.shared == "reads" else rest[:2]
    assert key is not None and value is not None
    if context.query_scales is not None:
        query = (query * context.query_scales[:, None, None]).to(query.dtype)
    sinks = weights[spec.sinks] if spec.sinks else None
    output = _sequences(context).attend(query, key, value, spec.scores, sinks)
    if spec.gated:
        output = output * rest[-1].sigmoid()
    return (output, key, value) if spec.shared == "writes" else (output, None, None)


def _latent_attention(
    spec: LatentAttention, weights: Weights, input: Tensor, context: Context
) -> Tensor:
    sizes = [spec.projections[0].outputs, spec.latent_up.inputs, spec.rotary_size]
    query, latent, rotated = linear(spec.projections, weights, input).split(sizes, 1)
    if spec.query_up is not None:
        query = linear([spec.query_up], weights, norm(spec.query_norm, weights, query))
    queries = Heads(0, spec.heads, spec.head_size, spec.head_size, spec.rotary, rotates_end=True)
    (query,) = split_heads(query, [queries], [None], context.cos, context.sin)
    one_head = Heads(0, 1, spec.rotary_size, spec.rotary_size, spec.rotary)
    (rotated,) = split_heads(rotated, [one_head], [None], context.cos, context.sin)
    expanded = linear([spec.latent_up], weights, norm(spec.latent_norm, weights, latent))
    sizes = [spec.head_size - spec.rotary_size, spec.value_size]
    key, value = expanded.unflatten(1, (spec.heads, -1)).split(sizes, 2)
    key = torch.cat([key, rotated.expand(-1, spec.heads, -1)], 2)
    return _sequences(context).attend(query, key, value, spec.scores, None)


def _delta_inputs(spec: DeltaRule, weights: Weights, input: Tensor) -> Sequence[Tensor]:
    """Queries, keys and values side by side; the gate; the write strength; the decay."""
    if len(spec.projections) == 4:
        joined, gate = (linear([layer], weights, input) for layer in spec.projections[:2])
        return joined, gate, *linear(spec.projections[2:], weights, input).chunk(2, 1)
    large, small = (
        linear([layer], weights, input).unflatten(1, (spec.key_heads, -1))
        for layer in spec.projections
    )
    values = spec.value_heads // spec.key_heads * spec.value_size
    *joined_parts, gate = large.split([spec.key_size, spec.key_size, values, values], 2)
    joined = torch.cat([part.flatten(1) for part in joined_parts], 1)
    return joined, *(part.flatten(1) for part in (gate, *small.chunk(2, 2)))


def _delta_rule(spec: DeltaRule, weights: Weights, input: Tensor, context: Context) -> Tensor:
    joined, gate, strength, decay = _delta_inputs(spec, weights, input)
    joined = _sequences(context).convolve(joined, weights[f"{spec.name}.convolution"])
    # An L2 norm is an RMS norm with other constants.
    size, unit = spec.key_size, (_L2_EPSILON / spec.key_size, spec.key_size**-0.5)
    queries = Heads(0, spec.key_heads, size, size, norm=unit)
    keys = queries._replace(start=spec.key_heads * size)
    values = Heads(2 * keys.start, spec.value_heads, spec.value_size, spec.value_size)
    query, key, value = split_heads(joined, [queries, keys, values])
    del joined
    rate = F.softplus(decay.float() + weights[f"{spec.name}.dt_bias"])
    log_decay = rate * -weights[f"{spec.name}.A_log"].float().exp()
    output = _sequences(context).delta_rule(query, key, value, log_decay, strength.sigmoid())
    parts = [(values._replace(start=0), spec.norm)]
    (output,) = _normed_heads(output.flatten(1), parts, weights, context, False)
    return output.flatten(1) * F.silu(gate)
