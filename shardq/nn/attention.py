"""Causal attention within samples that lie end to end, with no mask of tokens by tokens.

[Note: sinks] A sink is one more logit in each row's softmax, with no value. So it only scales the
row's output, by `sigmoid(lse - sink)`. Backward rebuilds the probabilities from the log-sum-exp, so
it is exact when given the scaled output and a log-sum-exp that includes the sink.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from shardq._compat import attention_internals
from shardq.nn import chunked_attention as chunked
from shardq.nn.precision import autocast_off, compute_dtype
from shardq.nn.samples import Samples, is_worth_a_plan

# torch's fused kernels take no wider heads, or are several times slower on them than products.
_WIDEST_FUSED = 256


class Scores(NamedTuple):
    scale: float
    window: int | None = None  # How many tokens a token sees, itself included.
    cap: float | None = None  # Scores become `cap * tanh(score / cap)`.
    chunk: int | None = None  # Samples are cut into pieces of so many tokens, by the caller.


@functools.cache
def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Asks about this card and its backward; a build with flash attention may not serve them."""
    if device.type != "cuda" or head_size % 8 or not attention_internals.HAS_FLASH:
        return False
    with torch.inference_mode(False):
        heads = torch.empty(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
        return can_use_flash_attention(SDPAParams(heads, heads, heads, None, 0.0, True, False))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    samples: Samples,
    scores: Scores,
    sinks: Tensor | None = None,
) -> Tensor:
    """All are (tokens, heads, size). There may be fewer key heads, and values of another size."""
    dtype, size, value_size = compute_dtype(query), query.shape[2], value.shape[2]
    heads = [tensor.to(dtype) for tensor in (query, key, value)]
    if scores.window and scores.window >= samples.longest:
        scores = scores._replace(window=None)
    fused = not scores.cap and size <= _WIDEST_FUSED
    flash = fused and value_size <= size and has_flash(query.device, dtype, size)
    if flash and value_size < size:
        heads[2] = F.pad(heads[2], (0, size - value_size))
    length = samples.length if sinks is None and not scores.window else None
    with autocast_off(query.device.type):
        if fused and length and (not flash or is_worth_a_plan(length)):
            output = _whole(heads, length, scores.scale, flash)
        elif fused and sinks is None and not flash:
            output = chunked.masked(heads, samples, scores)
        else:
            output = _Attend.apply(*heads, sinks, samples, scores, flash)
    return output if output.shape[2] == value_size else output[..., :value_size]


def _whole(heads: list[Tensor], length: int, scale: float, flash: bool) -> Tensor:
    if not flash:
        heads = chunked.ungrouped(heads)
    query, key, value = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in heads)
    output = F.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=flash
    )
    return output.transpose(1, 2).flatten(0, 1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        samples: Samples,
        scores: Scores,
        flash: bool,
    ) -> Tensor:
        if flash:
            ctx.settings = samples.cu_seqlens, samples.longest, scores.scale, scores.window
            forward, ctx.back = (
                attention_internals.flash_forward,
                attention_internals.flash_backward,
            )
        else:
            ctx.settings, forward, ctx.back = (samples, scores), chunked.forward, chunked.backward  # type: ignore[assignment]
        output, lse = forward((query, key, value), *ctx.settings)
        if sinks is not None:  # See [Note: sinks].
            output *= (lse - sinks[:, None]).sigmoid_().T[..., None]
            lse = torch.logaddexp(lse, sinks[:, None].to(lse.dtype))
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, sinks), grad_sinks = ctx.saved_tensors, None
        with autocast_off(grad.device.type):
            grads = ctx.back(grad.contiguous(), tuple(saved), *ctx.settings)
            if ctx.needs_input_grad[3]:
                output, lse = saved[3:]
                along = (grad.float() * output).sum(2).T
                grad_sinks = -((sinks[:, None] - lse).exp() * along).sum(1).to(sinks.dtype)
        return *grads, grad_sinks, None, None, None
