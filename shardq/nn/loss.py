"""Log-probabilities through an output head, a chunk of logits at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq.kernels.step import kernels_for
from shardq.nn.precision import autocast_off
from shardq.tensor.nf4 import NF4Tensor

# Large enough to keep the matmuls efficient; in 16 bits a chunk then takes at most 512 MiB.
_CHUNK_TOKENS = 2048
_CHUNK_LOGITS = 1 << 28


def chunk_tokens(vocabulary: int) -> int:
    return min(_CHUNK_TOKENS, max(_CHUNK_LOGITS // vocabulary // 128 * 128, 1))


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: `cap * tanh(logits * scale / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    rule: LogitRule | None = None,
    rows: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The float32 log-probability of each of `targets` (tokens) from `hidden` (tokens, width).

    Each value has a gradient of its own, so any loss can be built on them. `rows` are indices
    and the values that stand in for those rows of `weight`, which is neither copied nor changed.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    weight = weight.dequantize(dtype) if isinstance(weight, NF4Tensor) else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    indices, values = (rows[0], rows[1].to(dtype)) if rows else (None, None)
    if rows and (weight.requires_grad or (bias is not None and bias.requires_grad)):
        weight, indices, values = weight.index_copy(0, rows[0], rows[1].to(dtype)), None, None
    with autocast_off(kind):
        arguments = (hidden.to(dtype), weight, bias, values, indices, targets.long())
        return _LogProbs.apply(*arguments, rule or LogitRule(), torch.is_grad_enabled())


def _chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    targets: Tensor,
    rule: LogitRule,
    differentiate: bool,
    rows: tuple[Tensor, Tensor] | None = None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's tokens, their log-probabilities, and the gradients of those by the logits."""
    step = chunk_tokens(len(weight))
    buffer = hidden.new_empty(min(step, len(hidden)), len(weight))
    for start in range(0, len(hidden), step):
        part = slice(start, start + step)
        logits = F.linear(hidden[part], weight, bias, out=buffer[: len(targets[part])])  # type: ignore[call-arg]
        if rows:
            indices, values = rows
            logits[:, indices] = F.linear(
                hidden[part], values, bias if bias is None else bias[indices]
            )
        arguments = (targets[part], rule.scale, rule.cap, differentiate)
        yield part, kernels_for(logits).log_softmax_at(logits, *arguments), logits


class _LogProbs(torch.autograd.Function):
    """A frozen head's backward needs neither logits nor head: forward takes the gradient at once.

    A trained head's gradient depends on each token's weight in the loss, which forward does not
    know, so its backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        values: Any,
        indices: Any,
        targets: Tensor,
        rule: LogitRule,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.rule, ctx.trained = rule, any(ctx.needs_input_grad[1:3])
        early = grad_enabled and any(ctx.needs_input_grad) and not ctx.trained
        rows = None if values is None else (indices, values)
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        slopes = hidden.new_empty(hidden.shape if early else 0)
        by_rows = hidden.new_empty(len(hidden), len(values) if rows else 0)
        chunks = _chunks(hidden, weight, bias, targets, rule, early, rows)
        for part, log_probs, grad_logits in chunks:
            result[part] = log_probs
            if early and rows:
                by_rows[part] = grad_logits[:, indices]
                grad_logits.index_fill_(1, indices, 0)
            if early:
                torch.mm(grad_logits, weight, out=slopes[part])
        if ctx.trained:
            ctx.save_for_backward(hidden, weight, bias, targets)
        elif early and rows:
            ctx.save_for_backward(slopes.addmm_(by_rows, values), by_rows, hidden)
        else:
            ctx.save_for_backward(slopes)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # In float32: a factor rounded to 16 bits would bias every token's gradient alike.
        factors, grad_weight, grad_bias = upstream[:, None] * ctx.rule.scale, None, None
        grad_values = None
        with autocast_off(upstream.device.type):
            if ctx.trained:
                slopes, grad_weight, grad_bias = _through_trained_head(ctx, factors)
            else:
                slopes, *for_rows = ctx.saved_tensors
                if ctx.needs_input_grad[3]:
                    by_rows, hidden = for_rows
                    grad_values = (by_rows * factors).to(hidden.dtype).T @ hidden
        grad_hidden = torch.mul(slopes, factors, out=torch.empty_like(slopes))
        return grad_hidden, grad_weight, grad_bias, grad_values, None, None, None, None


def _through_trained_head(ctx: Any, factors: Tensor) -> tuple[Tensor, Any, Any]:
    hidden, weight, bias, targets = ctx.saved_tensors
    slopes = hidden.new_empty(hidden.shape)
    grad_weight, grad_bias = (
        torch.zeros_like(tensor, dtype=torch.float32) if needed else None
        for tensor, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
    )
    for part, _, grad_logits in _chunks(hidden, weight, bias, targets, ctx.rule, True):
        torch.mm(grad_logits, weight, out=slopes[part])
        grad_logits *= factors[part]
        if grad_weight is not None:
            grad_weight += grad_logits.T @ hidden[part]
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=torch.float32)
    return slopes, grad_weight, grad_bias
