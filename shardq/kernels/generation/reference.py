"""Adapted products, attention and the gated delta rule for new tokens, whose past lies in a cache.

New tokens lie end to end. For each of their sequences, `starts` has its first token, and then the
end; `slots` has its row in the page table and among the states.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RowFormat
from shardq.kernels import ops

# The scale, window, cap and chunk, as in `nn.attention.Scores`.
Scores = tuple[float, int | None, float | None, int | None]
# Bounds on what exists at once: the queries that have scores, and the keys that are copied.
_AT_ONCE, _COPIED_KEYS = 64, 1 << 14


def adapted_linear(
    input: Tensor, packed: Tensor, fmt: RowFormat, bias: Tensor | None, down: Tensor, up: Tensor
) -> Tensor:
    """`input @ weight.T + bias + input @ down.T @ up.T`, for a rank that is a multiple of 16.

    The adapter's term joins the sum before that is rounded; after it, a small one would vanish.
    """
    weight = ops.dequantize(packed, fmt, input.dtype)
    return F.linear(input @ down.T, up, bias).addmm_(input, weight.T)


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    longest: int,
    scores: Scores,
    sinks: Tensor | None,
) -> Tensor:
    """`query` is (tokens, heads, size). The cache already holds the new tokens' keys and values.

    Args:
        keys, values: (pages, tokens of a page, key heads, size).
        table: For each slot, its pages in order.
        longest: No sequence has more new tokens.
    """
    pages = table[slots]
    if longest == 1:
        count = max(_COPIED_KEYS // (int(positions.max()) + 1), 1)
        parts = (x.split(count) for x in (query[:, None], pages, positions[:, None]))
        pieces = list(zip(*parts, strict=True))
    else:
        pieces = [
            (query[None, own], pages[None, index], positions[None, own])
            for index, (start, end) in enumerate(pairwise(starts.tolist()))
            for own in (slice(at, min(at + _AT_ONCE, end)) for at in range(start, end, _AT_ONCE))
        ]
    attend = partial(_attend, keys=keys, values=values, scores=scores, sinks=sinks)
    return torch.cat([attend(*piece) for piece in pieces])


def _attend(
    query: Tensor,
    pages: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Scores,
    sinks: Tensor | None,
) -> Tensor:
    """For queries that start with (sequences, tokens)."""
    (scale, window, cap, chunk), (page, key_heads) = scores, keys.shape[1:3]
    earlier = torch.arange(int(positions.max()) + 1, device=query.device)
    # Past a sequence's end, the cache holds anything at all. Its last token stands in.
    stored = torch.minimum(earlier, positions[:, -1:])
    places = pages.gather(1, stored // page) * page + stored % page
    key, value = (pool.flatten(0, 1)[places].float() for pool in (keys, values))
    logits = torch.einsum("sthgd,skhd->shgtk", query.float().unflatten(2, (key_heads, -1)), key)
    logits = logits * scale if cap is None else (logits * (scale / cap)).tanh() * cap
    positions = positions[:, None, None, :, None]
    hidden = earlier > positions
    if window:
        hidden |= earlier <= positions - window
    if chunk:
        hidden |= earlier < positions - positions % chunk
    weights = logits.masked_fill_(hidden, -torch.inf).softmax(-1)
    if sinks is not None:
        weights *= (logits.logsumexp(-1, True) - sinks.view(key_heads, -1, 1, 1)).sigmoid()
    output = torch.einsum("shgtk,skhd->sthgd", weights, value)
    return output.flatten(2, 3).flatten(0, 1).to(query.dtype)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
) -> Tensor:
    """`nn.delta_rule.gated_delta_rule`, a token at a time, from and into the `states`.

    Those are float32, and (slots, value heads, key size, value size).
    """
    group, lengths = value.shape[1] // key.shape[1], starts.diff()
    query, key = (x.float().repeat_interleave(group, 1)[:, :, None] for x in (query, key))
    decay, strength = (x[..., None, None] for x in (log_decay.float().exp(), strength.float()))
    output = torch.empty_like(value)
    for offset in range(int(lengths.max())):
        own, at = slots[offset < lengths], starts[:-1][offset < lengths] + offset
        state = states[own] * decay[at]
        state += key[at].mT * (strength[at] * (value[at, :, None] - key[at] @ state))
        states[own] = state
        output[at] = (query[at] @ state * key.shape[-1] ** -0.5).squeeze(2).to(output.dtype)
    return output
