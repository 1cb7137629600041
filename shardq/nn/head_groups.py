"""Attention and the delta rule, a group of heads at a time, for long batches.

Their kernels' backward takes several times the size of its inputs as scratch memory. Each group is
also a tensor of its own, so that no other library's kernel indexes past 2^31 values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardq.nn.block.sizes import heads_at_once


def in_groups(
    function: Callable[..., Tensor], by_head: Sequence[Tensor], by_key_head: Sequence[Tensor]
) -> Tensor:
    """`function(*by_head, *by_key_head)`. Its output and all of these have the heads second."""
    (tokens, heads, size), key_heads = by_head[0].shape, by_key_head[0].shape[1]
    step, sharing = heads_at_once(tokens, heads, key_heads, size), heads // key_heads
    if step == heads:
        return function(*by_head, *by_key_head)

    def groups(tensors: Sequence[Tensor], step: int) -> list[tuple[Tensor, ...]]:
        parts = ([part.contiguous() for part in tensor.split(step, 1)] for tensor in tensors)
        return list(zip(*parts, strict=True))

    keys = groups(by_key_head, max(step // sharing, 1))
    outputs = [
        function(*own, *keys[index * step // max(step, sharing)])
        for index, own in enumerate(groups(by_head, step))
    ]
    return torch.cat(outputs, 1)
