"""Running the part of a block that takes each token alone in tiles of tokens, for long batches.

[Note: tiles inside a checkpoint] Each tile is a checkpoint of its own, so backward holds one tile's
activations at a time. The block's checkpoint recomputes until the last tensor that was saved in it.
So all the tiles' inputs are saved there before the first tile runs, and a tile is computed twice,
as it is in a block without tiles, and not three times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardq.parallel.context import even_ranges

# `checkpoint(function, inputs)`
Checkpoint = Callable[[Callable[..., Any], Sequence[Tensor]], Any]


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


class _Inputs:
    """Tensors that are saved whole. See [Note: tiles inside a checkpoint]."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._saver = _Save.apply(anchor, *(tensor.detach() for tensor in tensors))

    @cached_property
    def _tensors(self) -> tuple[Tensor, ...]:  # A checkpoint hands out each tensor only once.
        return self._saver.grad_fn.saved_tensors

    def standing_in_for(self, tiles: Sequence[Tensor], rows: range) -> saved_tensors_hooks:
        """Within it, saving one of `tiles` holds no memory."""
        numbers = {id(tile): number for number, tile in enumerate(tiles)}

        def unpack(saved: int | Tensor) -> Tensor:
            return self._tensors[saved][rows.start : rows.stop] if isinstance(saved, int) else saved

        return saved_tensors_hooks(lambda tensor: numbers.get(id(tensor), tensor.detach()), unpack)


def by_tiles(
    count: int, checkpoint: Checkpoint, function: Callable[..., Any], *inputs: Tensor
) -> list[Any]:
    """`function(*inputs)`, whose inputs and outputs have a row for each token, in `count` tiles."""
    tokens = len(inputs[0])
    if tokens < count:  # A short batch beside other ranks' long ones. No tile may be empty.
        filled = torch.arange(count, device=inputs[0].device) % tokens
        outputs = by_tiles(count, checkpoint, function, *(tensor[filled] for tensor in inputs))
        return [None if output is None else output[:tokens] for output in outputs]
    ranges = even_ranges(tokens, count)
    tiles = zip(*(tensor.split(list(map(len, ranges))) for tensor in inputs), strict=True)
    if torch.is_grad_enabled():
        saved, results = _Inputs(inputs), []
        for rows, own in zip(ranges, tiles, strict=True):
            with saved.standing_in_for(own, rows):
                results.append(checkpoint(function, own))
    else:
        results = [function(*own) for own in tiles]
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)]
