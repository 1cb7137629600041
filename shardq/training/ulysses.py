"""A block's `Sequences` under context parallelism, as in DeepSpeed-Ulysses.

A rank has some of the tokens. Around attention and the delta rule it trades those for all the
tokens of some heads, so packing, windows and sinks need nothing of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq.format import ceil_div
from shardq.nn.attention import Scores
from shardq.nn.block.mixers import Whole
from shardq.nn.delta_rule import causal_convolution
from shardq.nn.precision import compute_dtype
from shardq.nn.samples import Samples
from shardq.parallel.context import TokenSplit, even_ranges


def key_ranges(heads: Sequence[range], key_heads: int) -> list[range]:
    """The key heads that each range of heads reads. One may serve several ranks."""
    group = heads[-1].stop // key_heads
    return [range(r.start // group, ceil_div(r.stop, group)) if r else range(0) for r in heads]


class Ulysses(NamedTuple):
    samples: Samples  # Of all the ranks' tokens.
    split: TokenSplit

    @property
    def longest(self) -> int:
        return self.samples.longest

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        dtype, heads = compute_dtype(query), even_ranges(query.shape[1], len(self.split.counts))
        query, key, value = self._to_heads(
            heads, [query.to(dtype)], [key.to(dtype), value.to(dtype)]
        )
        own = heads[self.split.rank]
        sinks = None if sinks is None else sinks[own.start : own.stop]
        attend: Callable[..., Tensor] = Whole(self.samples).attend if own else _idle
        output = attend(query, key, value, scores, sinks).to(dtype)
        del query, key, value  # Groups of heads have saved copies of their own.
        return self.split.to_tokens(output, heads)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        heads = even_ranges(value.shape[1], len(self.split.counts))
        *others, query, key = self._to_heads(heads, [value, log_decay, strength], [query, key])
        rule: Callable[..., Tensor] = Whole(self.samples).delta_rule if query.numel() else _idle
        output = rule(query, key, *others).to(value.dtype)
        del query, key, others
        return self.split.to_tokens(output, heads)

    def convolve(self, input: Tensor, weight: Tensor) -> Tensor:
        """It looks back only a few tokens, so only each rank's last ones travel."""
        split, reach = self.split, weight.shape[2] - 1
        ends = TokenSplit(split.group, [min(count, reach) for count in split.counts])
        halo = ends.gather(input[max(len(input) - reach, 0) :])[: ends.own.start]
        start = split.own.start - min(len(halo), reach)
        firsts = (self.samples.firsts[start : split.own.stop] - start).clamp(min=0)
        joined = torch.cat([halo[max(len(halo) - reach, 0) :], input])
        output = causal_convolution(joined, weight, self.samples._replace(firsts=firsts))
        return output[-len(input) :]

    def _to_heads(
        self, heads: list[range], by_head: list[Tensor], by_key_head: list[Tensor]
    ) -> list[Tensor]:
        split, key_heads = self.split, by_key_head[0].shape[1]
        keys, group = key_ranges(heads, key_heads), heads[-1].stop // key_heads
        by_head = [split.to_heads(tensor, heads) for tensor in by_head]
        by_key_head = [split.to_heads(tensor, keys) for tensor in by_key_head]
        own, own_keys = heads[split.rank], keys[split.rank]
        if len(own_keys) > 1 and len(own) != group * len(own_keys):
            # Its key heads serve unequal numbers of its heads, so each head gets a copy.
            read = torch.arange(own.start, own.stop, device=by_head[0].device) // group
            by_key_head = [x.index_select(1, read - own_keys.start) for x in by_key_head]
        return by_head + by_key_head


def _idle(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    """No heads of output, on a rank with no head. It must still join each exchange's backward."""
    return value + sum(x.sum() for x in (query, key, *others) if isinstance(x, Tensor))
