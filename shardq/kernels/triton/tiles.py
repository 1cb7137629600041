"""The rule that picks the fused matmul's launch settings; tuned on an H100 and an H200."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from shardq.format import RUN, RowFormat, ceil_div


class Card(NamedTuple):
    processors: int
    warp_groups: bool  # Hopper's wgmma instructions
    tensor_memory: bool  # the tcgen05 instructions of data-centre Blackwell
    descriptors: bool  # the tensor memory accelerator (TMA), from Hopper on
    shared_bytes: int  # the most shared memory that one program may have


class Tile(NamedTuple):
    narrow: bool  # which of the two kernels
    tokens: int
    rows: int
    depth: int  # columns in a step; for the narrow kernel, in each warp's part of a step
    splits: int  # programs that share the columns, for the wide kernel
    warps: int
    stages: int


def card_with(processors: int, major: int, shared_bytes: int) -> Card:
    """`major` is the first number of the card's compute capability."""
    return Card(processors, major == 9, major in (10, 11), major >= 9, shared_bytes)


# What kernels are set up for in the interpreter, or when they are compiled with no card at hand.
CPU_CARD = card_with(4, 9, 227 << 10)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return CPU_CARD
    gpu: Any = torch.cuda.get_device_properties(device)
    return card_with(gpu.multi_processor_count, gpu.major, gpu.shared_memory_per_block_optin)


def _wide(card: Card, rows: int, columns: int, tokens: int, depth: int, turns: int = 1) -> Tile:
    """For `turns` tiles of tokens. Split the columns until a processor has about two programs."""
    programs, splits = ceil_div(rows, 64) * turns, 1
    most = min(8, columns // (2 * depth))
    while programs * splits < 1.5 * card.processors and 2 * splits <= most:
        splits *= 2
    # At 128 tokens a processor holds two programs, or three shallow ones. Fill the last wave.
    waves = [ceil_div(programs * splits, n * card.processors) * n for n in (2, 3)]
    if tokens == 128 and waves[1] < waves[0]:
        depth = 64
    return Tile(False, tokens, 64, depth, splits, warps=4, stages=3 if depth > 64 else 4)


def tiles_for(card: Card, rows: int, fmt: RowFormat) -> list[tuple[int, Tile]]:
    """Tiles, each with the most tokens it serves. More tokens than the last go to cuBLAS."""
    columns = fmt.columns
    # For a small weight, the second launch of a split would cost the host more than it saves.
    small = rows * columns <= 1 << 22 and columns <= 2048
    # Smaller blocks have more scales to stage in shared memory.
    depth = min(256, 4 * fmt.block_size)
    tiles = {32: _wide(card, rows, columns, 32, depth)}
    if card.warp_groups:
        if small:
            tiles[128] = tiles[32]._replace(splits=1)
        else:
            depth = min(depth, 128)
            tiles = {n: _wide(card, rows, columns, n, depth) for n in (16, 32, 64, 128)}
            tiles[256] = _wide(card, rows, columns, 128, 64, turns=2)
    # The narrow kernel reads one word of scales, which holds two of NVFP4's. With those it spills
    # registers on data-centre Blackwell, and wherever it has to divide them.
    if fmt.block_size >= RUN or (fmt.scale_type == "e4m3" and not card.tensor_memory):
        narrow = Tile(True, 8, 16, 256 if columns > 512 else 128, splits=1, warps=4, stages=2)
        tiles |= {1: narrow._replace(tokens=1), 32 if small else 8: narrow}
    return sorted(tiles.items())
