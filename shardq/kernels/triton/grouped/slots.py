"""Sharing groups of rows out among programs, when only the device knows their sizes.

[Note: slots] Each group is cut into tiles of TOKENS rows, and the tiles are numbered through. The
host launches as many *slots* as there can be tiles at most. Each program works out its own tile
from `ends`, and those with none return at once. An expert with no tokens is never read.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import aligned


def most_slots(rows: int, experts: int, tokens: int) -> int:
    return min(rows, ceil_div(rows, tokens) + experts - 1)


def gathered(input: Tensor, sources: Tensor | None) -> tuple[Tensor, Tensor]:
    """The two as a kernel takes them. Without GATHER, it does not read the second."""
    input = aligned(input)
    return input, input if sources is None else aligned(sources)


@triton.jit
def group_of(ends, expert):
    return tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)


@triton.jit
def tile_of(ends, slot, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """A slot's expert, its first row, and the end of its group. No tile gives the rows 0 to 0."""
    every = tl.arange(0, triton.next_power_of_2(EXPERTS))
    last = tl.load(ends + tl.minimum(every, EXPERTS - 1))
    first = tl.load(ends + tl.minimum(every, EXPERTS) - 1, every > 0, 0)
    tiles = (last - first + TOKENS - 1) // TOKENS
    through = tl.cumsum(tiles, 0)
    expert = tl.sum((through <= slot).to(tl.int32), 0)
    start = first + (slot - through + tiles) * TOKENS
    mine = every == expert
    return expert, tl.sum(tl.where(mine, start, 0), 0), tl.sum(tl.where(mine, last, 0), 0)


@triton.jit
def source_of(sources, row, GATHER: tl.constexpr):
    """The input row that an existing `row` reads."""
    return tl.load(sources + row) if GATHER else row
