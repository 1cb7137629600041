"""Attention for what flash attention does not take, a chunk of queries at a time.

A chunk meets only the keys from its earliest possible one to its own end. So time and memory follow
the window or the longest sample, and the chunks' shapes do not depend on where samples start.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.kernels.step import kernels_for
from shardq.kernels.step.reference import KEY_STEP
from shardq.nn.samples import Samples

if TYPE_CHECKING:
    from shardq.nn.attention import Scores

# Backward holds 12 bytes for each score of a chunk.
_MOST_SCORES = 1 << 25
_MOST_QUERIES = 512


def _chunks(
    query: Tensor, samples: Samples, scores: Scores
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each chunk's queries, its keys, and the first of those that each query sees."""
    (tokens, heads, _), reach = query.shape, scores.window or samples.longest
    place = torch.arange(tokens, dtype=torch.int32, device=query.device)
    earliest = torch.cat([samples.firsts, place[len(samples.firsts) :]])
    if scores.window:
        earliest = torch.maximum(earliest, place - (scores.window - 1))
    step = min(max(_MOST_SCORES // (heads * reach) // KEY_STEP, 1) * KEY_STEP, _MOST_QUERIES)
    for start in range(0, tokens, step):
        first = start - start % samples.length if samples.length else 0
        first = max(start - reach + 1, first) // KEY_STEP * KEY_STEP
        end = min(start + step, tokens)
        yield slice(start, end), slice(first, end), earliest[start:end] - first


def ungrouped(heads: Sequence[Tensor]) -> list[Tensor]:
    """SDPA's other kernels that save memory want as many key heads as query heads."""
    query, *others = heads
    copies = query.shape[1] // others[0].shape[1]
    return [query, *(x if copies == 1 else x.repeat_interleave(copies, 1) for x in others)]


def masked(heads: Sequence[Tensor], samples: Samples, scores: Scores) -> Tensor:
    """Through SDPA, for cards and dtypes that have no flash attention."""
    outputs, (query, key, value) = [], (x.transpose(0, 1)[None] for x in ungrouped(heads))
    for queries, keys, earliest in _chunks(heads[0], samples, scores):
        place = torch.arange(keys.stop - keys.start, device=query.device)
        mask = (place >= earliest[:, None]) & (place <= place[-len(earliest) :, None])
        seen = key[:, :, keys], value[:, :, keys]
        output = F.scaled_dot_product_attention(
            query[:, :, queries], *seen, mask, scale=scores.scale
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _whole_steps(tensor: Tensor) -> Tensor:
    """With zeros for the tokens that fill the last KEY_STEP, each a sample of its own."""
    missing = -len(tensor) % KEY_STEP
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """(tokens, heads, ...) as a view of shape (key heads, tokens, group, ...)."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)


def _float_product(left: Tensor, right: Tensor) -> Tensor:
    """Scores in 16 bits would be too coarse for an exponent."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def forward(heads: tuple[Tensor, ...], samples: Samples, scores: Scores) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, through plain products: for soft caps and wide heads."""
    tokens, (query, key, value) = len(heads[0]), map(_whole_steps, heads)
    count, softmax = key.shape[1], kernels_for(query).attention_softmax
    output = query.new_empty(*query.shape[:2], value.shape[2])
    lse = query.new_empty(query.shape[:2], dtype=torch.float32)
    queries, outputs, lses = (_by_key_head(x, count) for x in (query, output, lse))
    for own, seen, earliest in _chunks(query, samples, scores):
        logits = _float_product(queries[:, own].flatten(1, 2), key[seen].permute(1, 2, 0))
        weights, own_lse = softmax(logits, earliest, scores.scale, scores.cap, query.dtype)
        outputs[:, own] = (weights @ value[seen].transpose(0, 1)).view_as(outputs[:, own])
        lses[:, own] = own_lse.view_as(lses[:, own])
    return output[:tokens].detach(), lse[:tokens].T


def backward(
    grad: Tensor, saved: tuple[Tensor, ...], samples: Samples, scores: Scores
) -> tuple[Tensor, ...]:
    """`saved` are query, key, value, the output and the log-sum-exp."""
    tokens, (*heads, lse) = len(grad), saved
    grad, query, key, value, output, lse = map(_whole_steps, (grad, *heads, lse.T))
    count, softmax_backward = key.shape[1], kernels_for(query).attention_softmax_backward
    grad_query = torch.empty_like(query)
    key, value = key.transpose(0, 1), value.transpose(0, 1)
    grad_key, grad_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
    by_head = [_by_key_head(x, count) for x in (query, grad, output, lse)]
    for own, seen, earliest in _chunks(query, samples, scores):
        queries, grads, outputs, lses = (x[:, own].flatten(1, 2) for x in by_head)
        logits, slopes = (
            _float_product(left, right[:, seen].mT)
            for left, right in ((queries, key), (grads, value))
        )
        along = (grads.float() * outputs).sum(2)
        weights, grad_logits = softmax_backward(
            logits, earliest, scores.scale, scores.cap, query.dtype, slopes, lses, along
        )
        del logits, slopes
        target = _by_key_head(grad_query, count)[:, own]
        target.copy_((grad_logits @ key[:, seen]).view_as(target))
        grad_key[:, seen] += _float_product(grad_logits.mT, queries)
        grad_value[:, seen] += _float_product(weights.mT, grads)
    others = (x.transpose(0, 1)[:tokens].to(query.dtype) for x in (grad_key, grad_value))
    return grad_query[:tokens], *others
