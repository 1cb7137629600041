"""Launching the product with a stack: fused, or decoded a slice at a time for `grouped_mm`.

[Note: slices of outputs] Decoding must be bounded in memory. A run of experts would be the obvious
piece, but which input rows belong to it is known only on the device. So a piece is a run of
outputs, of all the experts that have tokens.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels.grouped import DECODED_BYTES
from shardq.kernels.triton.grouped.matmul import decode_kernel, finish_kernel, fused_kernel
from shardq.kernels.triton.grouped.slots import most_slots
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int


# None of these is tuned yet: `python -m benchmarks.experts products` times the choices.
# Each tile, after the most tokens that the average expert may have for it.
TILES = ((8, Tile(16, 32, 128, 4)), (48, Tile(64, 64, 64, 4)), (2**31, Tile(128, 128, 64, 8)))
# Up to this many tokens for the average expert, the fused kernel decodes most weights only once.
MOST_FUSED_TOKENS = 128
_SLICE_STEP = 128
_DECODED_SIDE = 64


@functools.cache
def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere torch's `grouped_mm` is a loop that waits for the device."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def product(
    input: Tensor,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    decodes = (
        len(input) > MOST_FUSED_TOKENS * len(stack)
        and has_grouped_mm(input.device, input.dtype)
        and input.shape[1] % 8 == 0  # `grouped_mm` wants rows of whole 16 bytes.
    )
    (decoded if decodes else fused)(input, stack, fmt, transposed, ends, thin, bias, out)


def _added(thin: Any, bias: Any, unread: Tensor) -> tuple[tuple[Tensor, ...], int, bool]:
    """The narrow matrix, factor and bias for a kernel; the rank; whether there is a bias."""
    tensors = (*(thin or (None, None)), bias)
    given = tuple(unread if tensor is None else aligned(tensor) for tensor in tensors)
    return given, thin[0].shape[1] if thin else 0, bias is not None


@functools.cache
def _fused_plan(
    fmt: RowFormat,
    shape: torch.Size,
    transposed: bool,
    tile: Tile,
    rank: int,
    bias: bool,
    repeat: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Kernel, Tensor]:
    constants = {
        "LAYOUT": tuple(layout_constants(fmt).values()),
        "EXPERTS": shape[0],
        "ROWS": shape[1],
        "TRANSPOSED": transposed,
        "REPEAT": repeat,
        "RANK": rank,
        "BIAS": bias,
        "TOKENS": tile.tokens,
        "WIDTH": tile.outputs,
        "DEPTH": tile.depth,
    }
    kernel = Kernel(fused_kernel, device, constants, num_warps=tile.warps, num_stages=2)
    return kernel, device_tables(device, fmt.table).values


def fused(
    input: Tensor,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`product`, with no decoded weight in memory."""
    count, experts = len(input), len(stack)
    tile = next(tile for most, tile in TILES if count <= most * experts)
    added, rank, has_bias = _added(thin, bias, out)
    kernel, values = _fused_plan(
        fmt, stack.shape, transposed, tile, rank, has_bias, 0, out.device, out.dtype
    )
    grid = (ceil_div(out.shape[1], tile.outputs), most_slots(count, experts, tile.tokens), 1)
    kernel.launch(grid, (aligned(input), aligned(stack), values, aligned(ends), *added, out), count)


def chosen_product(
    input: Tensor, stack: Tensor, fmt: RowFormat, transposed: bool, choices: Tensor
) -> Tensor:
    count, tile = len(choices), TILES[0][1]
    out = input.new_empty(count, fmt.columns if transposed else stack.shape[1])
    kernel, values = _fused_plan(
        fmt, stack.shape, transposed, tile, 0, False, count // len(input), out.device, out.dtype
    )
    tensors = (aligned(input), aligned(stack), values, aligned(choices.long()), out, out, out, out)
    kernel.launch((ceil_div(out.shape[1], tile.outputs), count, 1), tensors, count)
    return out


@functools.cache
def _decoded_plan(
    fmt: RowFormat,
    shape: torch.Size,
    transposed: bool,
    width: int,
    rank: int,
    bias: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Kernel, Kernel, Tensor]:
    decode = {
        "LAYOUT": tuple(layout_constants(fmt).values()),
        "ROWS": shape[1],
        "TRANSPOSED": transposed,
        "SLICE": width,
        "SIDE": _DECODED_SIDE,
    }
    finish = {
        "EXPERTS": shape[0],
        "OUTPUTS": fmt.columns if transposed else shape[1],
        "SLICE": width,
        "RANK": rank,
        "BIAS": bias,
        "TOKENS": _DECODED_SIDE,
        "WIDTH": _SLICE_STEP,
    }
    return (
        Kernel(decode_kernel, device, decode, num_warps=4),
        Kernel(finish_kernel, device, finish, num_warps=4),
        device_tables(device, fmt.table).values,
    )


def slice_width(experts: int, inputs: int, outputs: int) -> int:
    """Outputs to a slice: equal slices, as few as fit DECODED_BYTES."""
    steps = ceil_div(outputs, _SLICE_STEP)
    most = max(1, DECODED_BYTES // (2 * experts * inputs * _SLICE_STEP))
    return ceil_div(steps, ceil_div(steps, most)) * _SLICE_STEP


def decoded(
    input: Tensor,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`product` through torch's `grouped_mm`; see [Note: slices of outputs]."""
    input, stack, ends = aligned(input), aligned(stack), aligned(ends)
    (count, inputs), experts, outputs = input.shape, len(stack), out.shape[1]
    width = slice_width(experts, inputs, outputs)
    added, rank, has_bias = _added(thin, bias, out)
    decode, finish, values = _decoded_plan(
        fmt, stack.shape, transposed, width, rank, has_bias, out.device, out.dtype
    )
    rows, columns = (inputs, width) if transposed else (width, inputs)
    dense = input.new_empty(experts, rows, columns)
    decode_grid = (ceil_div(columns, _DECODED_SIDE), ceil_div(rows, _DECODED_SIDE), experts)
    finish_grid = (width // _SLICE_STEP, most_slots(count, experts, _DECODED_SIDE), 1)
    for first in range(0, outputs, width):
        decode.launch(decode_grid, (stack, values, ends, dense), first)
        part = F.grouped_mm(input, dense if transposed else dense.mT, offs=ends)
        finish.launch(finish_grid, (aligned(part), ends, *added, out), first)
