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
) -> Tensor:
    """The float32 log-probability of each of `targets` (tokens) from `hidden` (tokens, width).

    Each value has a gradient of its own, so any loss can be built on them.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    weight = weight.dequantize(dtype) if isinstance(weight, NF4Tensor) else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    with autocast_off(kind):
        arguments = (hidden.to(dtype), weight, bias, targets.long(), rule or LogitRule())
        return _LogProbs.apply(*arguments, torch.is_grad_enabled())


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, rule: LogitRule, differentiate: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's tokens, their log-probabilities, and the gradients of those by the logits."""
    step = chunk_tokens(len(weight))
    buffer = hidden.new_empty(min(step, len(hidden)), len(weight))
    for start in range(0, len(hidden), step):
        part = slice(start, start + step)
        logits = F.linear(hidden[part], weight, bias, out=buffer[: len(targets[part])])  # type: ignore[call-arg]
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
        targets: Tensor,
        rule: LogitRule,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.rule, ctx.trained = rule, any(ctx.needs_input_grad[1:3])
        early = grad_enabled and ctx.needs_input_grad[0] and not ctx.trained
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        slopes = hidden.new_empty(hidden.shape if early else 0)
        for part, log_probs, grad_logits in _chunks(hidden, weight, bias, targets, rule, early):
            result[part] = log_probs
            if early:
                torch.mm(grad_logits, weight, out=slopes[part])
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.trained else (slopes,)))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # In float32: a factor rounded to 16 bits would bias every token's gradient alike.
        factors, grad_weight, grad_bias = upstream[:, None] * ctx.rule.scale, None, None
        if ctx.trained:
            with autocast_off(upstream.device.type):
                slopes, grad_weight, grad_bias = _through_trained_head(ctx, factors)
        else:
            (slopes,) = ctx.saved_tensors
        grad_hidden = torch.mul(slopes, factors, out=torch.empty_like(slopes))
        return grad_hidden, grad_weight, grad_bias, None, None, None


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
