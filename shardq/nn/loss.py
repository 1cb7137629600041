"""Log-probabilities and divergences through an output head, a chunk of logits at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
# A divergence and its gradient hold several float32 tensors of this many values.
FLOAT_LOGITS = 1 << 24

# From a chunk's logits, its tokens and whether to differentiate, to a value for each token. To
# differentiate, it overwrites the logits with the gradients of those values.
_Reduction = Callable[[Tensor, slice, bool], Tensor]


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

    def at(self, temperature: float) -> LogitRule:
        return LogitRule(self.scale / temperature, self.cap and self.cap / temperature)


@dataclass(frozen=True)
class Logits:
    """The logits of some tokens, as the arguments of the head that would compute them."""

    hidden: Tensor  # (tokens, width). With no `weight`, the logits themselves.
    weight: Tensor | None = None
    bias: Tensor | None = None
    rule: LogitRule = LogitRule()
    # Indices, and the values that stand in for those rows of `weight`, which is not copied.
    rows: tuple[Tensor, Tensor] | None = None

    def at(self, temperature: float) -> Logits:
        return replace(self, rule=self.rule.at(temperature))

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def first(self, count: int) -> Logits:
        """Those of the first `count` tokens of the vocabulary."""
        if count == self.vocabulary:
            return self
        if (head := self.dense()).weight is None:
            return replace(head, hidden=head.hidden[:, :count])
        bias = None if head.bias is None else head.bias[:count]
        return replace(head, weight=head.weight[:count], bias=bias)

    def dense(self) -> Logits:
        """With every tensor in the type of the computation."""
        kind, weight, bias = self.hidden.device.type, self.weight, self.bias
        autocast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else self.hidden.dtype
        if weight is None:
            return self
        weight = weight.dequantize(dtype) if isinstance(weight, NF4Tensor) else weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        rows = self.rows and (self.rows[0], self.rows[1].to(dtype))
        if rows and (weight.requires_grad or (bias is not None and bias.requires_grad)):
            weight, rows = weight.index_copy(0, *rows), None
        return Logits(self.hidden.to(dtype), weight, bias, self.rule, rows)

    def compute(self, tokens: slice, out: Tensor | None = None) -> Tensor:
        """Of `dense` logits: those of `tokens`, before the rule."""
        hidden, bias = self.hidden[tokens], self.bias
        if self.weight is None:
            return hidden
        logits = F.linear(hidden, self.weight, bias, out=out)  # type: ignore[call-arg]
        if self.rows:
            indices, values = self.rows
            logits[:, indices] = F.linear(hidden, values, bias if bias is None else bias[indices])
        return logits


# From the logits at a batch's targets, and those targets, to one float32 value for each.
PerToken = Callable[[Logits, Tensor], Tensor]


def token_log_probs(logits: Logits, targets: Tensor) -> Tensor:
    """Each target's log-probability, with a gradient of its own, so any loss can use them."""
    rule, targets = logits.rule, targets.long()
    if logits.weight is None:
        return -F.cross_entropy(rule.apply(logits.hidden.float()), targets, reduction="none")

    def reduce(chunk: Tensor, tokens: slice, differentiate: bool) -> Tensor:
        arguments = (targets[tokens], rule.scale, rule.cap, differentiate)
        return kernels_for(chunk).log_softmax_at(chunk, *arguments)

    return _reduce(logits, reduce, rule.scale)  # The kernel's gradients lack that factor.


def token_divergences(logits: Logits, teacher: Logits, reverse: bool) -> Tensor:
    """Each token's KL(teacher || model), or with `reverse` its KL(model || teacher)."""
    teacher = teacher.dense()

    def divergence(own: Tensor, taught: Tensor) -> Tensor:
        p = teacher.rule.apply(taught.float()).log_softmax(-1)
        q = logits.rule.apply(own.float()).log_softmax(-1)
        p, q = (q, p) if reverse else (p, q)
        return (p.exp() * (p - q)).sum(-1)

    if logits.weight is None:
        return divergence(logits.hidden, teacher.compute(slice(None)))

    def reduce(chunk: Tensor, tokens: slice, differentiate: bool) -> Tensor:
        step, found = max(FLOAT_LOGITS // chunk.shape[1], 1), []
        for own, taught in zip(chunk.split(step), teacher.compute(tokens).split(step), strict=True):
            with torch.set_grad_enabled(differentiate):
                leaf = own.detach().requires_grad_(differentiate)
                values = divergence(leaf, taught)
                total = values.sum()
            if differentiate:
                own.copy_(torch.autograd.grad(total, leaf)[0])
            found.append(values.detach())
        return torch.cat(found)

    return _reduce(logits, reduce, 1.0)


def _reduce(logits: Logits, reduction: _Reduction, factor: float) -> Tensor:
    head = logits.dense()
    indices, values = head.rows or (None, None)
    with autocast_off(head.hidden.device.type):
        tensors = (head.hidden, head.weight, head.bias, values, indices)
        return _Reduced.apply(*tensors, reduction, factor, torch.is_grad_enabled())


def _chunks(
    head: Logits, reduction: _Reduction, differentiate: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's tokens, their values, and the gradients of those by the logits."""
    assert head.weight is not None
    count, step = len(head.hidden), chunk_tokens(len(head.weight))
    buffer = head.hidden.new_empty(min(step, count), len(head.weight))
    for start in range(0, count, step):
        part = slice(start, start + step)
        logits = head.compute(part, buffer[: count - start])
        yield part, reduction(logits, part, differentiate), logits


class _Reduced(torch.autograd.Function):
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
        reduction: _Reduction,
        factor: float,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.factor, ctx.trained = factor, any(ctx.needs_input_grad[1:3])
        early = grad_enabled and any(ctx.needs_input_grad) and not ctx.trained
        rows = None if values is None else (indices, values)
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        slopes = hidden.new_empty(hidden.shape if early else 0)
        by_rows = hidden.new_empty(len(hidden), len(values) if rows else 0)
        chunks = _chunks(Logits(hidden, weight, bias, rows=rows), reduction, early)
        for part, reduced, grad_logits in chunks:
            result[part] = reduced
            if early and rows:
                by_rows[part] = grad_logits[:, indices]
                grad_logits.index_fill_(1, indices, 0)
            if early:
                torch.mm(grad_logits, weight, out=slopes[part])
        if ctx.trained:
            ctx.reduction = reduction
            ctx.save_for_backward(hidden, weight, bias)
        elif early and rows:
            ctx.save_for_backward(slopes.addmm_(by_rows, values), by_rows, hidden)
        else:
            ctx.save_for_backward(slopes)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # In float32: a factor rounded to 16 bits would bias every token's gradient alike.
        factors, grad_weight, grad_bias = upstream[:, None] * ctx.factor, None, None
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
    hidden, weight, bias = ctx.saved_tensors
    slopes = hidden.new_empty(hidden.shape)
    grad_weight, grad_bias = (
        torch.zeros_like(tensor, dtype=torch.float32) if needed else None
        for tensor, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
    )
    for part, _, grad_logits in _chunks(Logits(hidden, weight, bias), ctx.reduction, True):
        torch.mm(grad_logits, weight, out=slopes[part])
        grad_logits *= factors[part]
        if grad_weight is not None:
            grad_weight += grad_logits.T @ hidden[part]
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=torch.float32)
    return slopes, grad_weight, grad_bias
