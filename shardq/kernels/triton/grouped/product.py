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
from shardq.kernels.grouped.reference import rows_of
from shardq.kernels.triton.grouped.fused import Call, fused_kernel
from shardq.kernels.triton.grouped.matmul import decode_kernel, finish_kernel
from shardq.kernels.triton.grouped.slots import gathered, most_slots
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants
from shardq.kernels.triton.tiles import card_of


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    tails: int


_FEW = Tile(16, 64, 128, 4, 3, 0)
# The fused kernel decodes again for each tile of tokens, which stops paying at about this many.
MOST_FUSED_TOKENS = 512
_SLICE_STEP = 128
_DECODED_SIDE = 64


def tile_for(tokens: float, transposed: bool) -> Tile:
    """For that many tokens to the average expert. From `benchmarks.experts` on an H100."""
    if tokens <= 8:
        return _FEW
    if tokens <= 48:
        return Tile(64, 64, 64, 4, 3, 2)
    return Tile(128, 128, 64, 4 if transposed else 8, 3, 2)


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
    sources: Tensor | None,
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
        len(out) > MOST_FUSED_TOKENS * len(stack)
        and has_grouped_mm(input.device, input.dtype)
        and input.shape[1] % 8 == 0  # `grouped_mm` wants rows of whole 16 bytes.
    )
    (decoded if decodes else fused)(input, sources, stack, fmt, transposed, ends, thin, bias, out)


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
    gather: bool,
    repeat: int,
    rank: int,
    bias: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Kernel, Tensor]:
    layout = tuple(layout_constants(fmt).values())
    tiling = tile.outputs, tile.depth, card_of(device).tensor_memory
    call = Call(shape[0], shape[1], transposed, gather, repeat, rank, bias, *tiling)
    constants = {"LAYOUT": layout, "CALL": call, "TOKENS": tile.tokens, "TAILS": tile.tails}
    kernel = Kernel(fused_kernel, device, constants, num_warps=tile.warps, num_stages=tile.stages)
    return kernel, device_tables(device, fmt.table).byte_planes[dtype]


def fused(
    input: Tensor,
    sources: Tensor | None,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`product`, with no decoded weight in memory."""
    count, experts, gather = len(out), len(stack), sources is not None
    tile = tile_for(count / experts, transposed)
    added, rank, has_bias = _added(thin, bias, out)
    kernel, table = _fused_plan(
        fmt, stack.shape, transposed, tile, gather, 0, rank, has_bias, out.device, out.dtype
    )
    grid = (ceil_div(out.shape[1], tile.outputs), most_slots(count, experts, tile.tokens), 1)
    tensors = (*gathered(input, sources), aligned(stack), table, *added, out, aligned(ends))
    kernel.launch(grid, tensors, count)


def chosen_product(
    input: Tensor, stack: Tensor, fmt: RowFormat, transposed: bool, choices: Tensor
) -> Tensor:
    count, tile = len(choices), _FEW
    out = input.new_empty(count, fmt.columns if transposed else stack.shape[1])
    repeat = count // len(input)
    kernel, table = _fused_plan(
        fmt, stack.shape, transposed, tile, False, repeat, 0, False, out.device, out.dtype
    )
    tensors = (*gathered(input, None), aligned(stack), table, out, out, out, out)
    grid = (ceil_div(out.shape[1], tile.outputs), count, 1)
    kernel.launch(grid, (*tensors, aligned(choices.long())), count)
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
    sources: Tensor | None,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`product` through torch's `grouped_mm`; see [Note: slices of outputs]."""
    input, stack, ends = aligned(rows_of(input, sources)), aligned(stack), aligned(ends)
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
