"""The kernels in plain torch, for any device. They define what the Triton kernels compute."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq.format import RUN, TABLES, ZERO_CODE, RowFormat, ceil_div
from shardq.kernels import search, tables
from shardq.kernels.scales import (
    as_factors,
    pad_to,
    read_offsets,
    read_scales,
    read_tensor_scales,
    rebased,
    with_tensor_scale,
    write_scales,
    write_tail,
)

# Weights handled at a time. On a CPU this keeps the temporaries in cache.
_CHUNK = {"cpu": 1 << 18}
_DEFAULT_CHUNK = 1 << 22


def row_chunks(rows: Tensor, fmt: RowFormat) -> Iterator[slice]:
    """Slices that cover the rows of a matrix, each with a bounded number of weights."""
    padded_columns = max(1, fmt.blocks * fmt.block_size)
    step = max(1, _CHUNK.get(rows.device.type, _DEFAULT_CHUNK) // padded_columns)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _block_chunks(fmt: RowFormat, device: torch.device) -> Iterator[tuple[slice, slice, slice]]:
    """Cut a very long row: slices of its columns, its code bytes and its blocks."""
    step = _CHUNK.get(device.type, _DEFAULT_CHUNK)
    for start in range(0, fmt.columns, step):
        stop = start + step
        yield (
            slice(start, stop),
            slice(start // 2, min(stop // 2, fmt.scales_offset)),
            slice(start // fmt.block_size, stop // fmt.block_size),
        )


@functools.cache
def _pairs(device: torch.device, table: str) -> Tensor:
    """One 8-byte lookup decodes both codes of a byte."""
    values = torch.tensor(TABLES[table], dtype=torch.float32, device=device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int64).flatten()


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        torch.tensor(tables.THRESHOLDS, dtype=torch.int32, device=device),
        torch.tensor(tables.ERRORS, dtype=torch.int32, device=device),
    )


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(index.shape)


def _swap_run_order(pairs: Tensor) -> Tensor:
    """Column order to stored order, or back: each run of 16 bytes is a 4 x 4 transpose."""
    return pairs.unflatten(1, (-1, 4, 4)).transpose(2, 3).flatten(1)


def _pack_codes(codes: Tensor) -> Tensor:
    codes = pad_to(codes, RUN, ZERO_CODE)
    return _swap_run_order(codes[:, 0::2] | codes[:, 1::2] << 4)


class Parts(NamedTuple):
    """All that packed rows hold. A weight is `(fmt.values[code] - offset) * its block's scale`."""

    codes: Tensor  # uint8 (rows, columns)
    scales: Tensor  # float32 (rows, blocks), without the tensor scale
    tensor_scales: Tensor | None = None  # float32 (rows, 1). One number will do for writing.
    offsets: Tensor | None = None  # int8 (rows, blocks)

    def columns(self, start: int, stop: int, block_size: int) -> Parts:
        """`start` is on a block edge."""
        blocks = slice(ceil_div(start, block_size), ceil_div(stop, block_size))
        offsets = None if self.offsets is None else self.offsets[:, blocks]
        return Parts(self.codes[:, start:stop], self.scales[:, blocks], self.tensor_scales, offsets)


def read_parts(packed: Tensor, fmt: RowFormat) -> Parts:
    """Exactly what the rows of the matrix `packed` hold. A part that `fmt` lacks is None."""
    if packed.numel() == 0 or packed.is_meta:
        scales = packed.new_zeros(len(packed), fmt.blocks, dtype=torch.float32)
        return Parts(
            packed.new_empty(len(packed), fmt.columns),
            scales,
            scales.new_zeros(len(packed), 1) if fmt.has_tensor_scale else None,
            scales.to(torch.int8) if fmt.offsets else None,
        )
    pairs = _swap_run_order(packed[:, : fmt.scales_offset])
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)[:, : fmt.columns]
    tail = read_scales(packed, fmt), read_tensor_scales(packed, fmt), read_offsets(packed, fmt)
    return Parts(codes, *tail)


def write_parts(parts: Parts, fmt: RowFormat, exactly: bool = True) -> Tensor:
    """The inverse of `read_parts`. Raises if `fmt` cannot hold the scales without loss.

    Unless `exactly`, nothing is checked, and a scale that finds no window is stored as zero.
    """
    given = parts.tensor_scales is not None, parts.offsets is not None
    if given != (fmt.has_tensor_scale, fmt.offsets):
        raise ValueError(f"The tensor scale and the offsets must be those that {fmt} has.")
    packed = parts.codes.new_empty(len(parts.codes), fmt.row_bytes)
    if packed.numel() == 0 or packed.is_meta:
        return packed
    packed[:, : fmt.scales_offset] = _pack_codes(parts.codes)
    write_tail(packed, fmt, parts.scales, parts.tensor_scales, parts.offsets)
    if exactly and fmt.scale_bytes < 4 and not torch.equal(read_scales(packed, fmt), parts.scales):
        raise ValueError(
            f"These block scales are not exact as {fmt.scale_type}."
            if fmt.scale_type
            else "These block scales do not fit 8 bits exactly: they are too precise, or too far "
            "apart to share a row. Use double_quant=False."
        )
    return packed


def pack_rows(codes: Tensor, scales: Tensor, fmt: RowFormat, exactly: bool = True) -> Tensor:
    """`write_parts`, for a format that has only codes and scales."""
    return write_parts(Parts(codes, scales), fmt, exactly)


def unpack_rows(packed: Tensor, fmt: RowFormat) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_rows`."""
    if fmt.has_tensor_scale or fmt.offsets:
        raise ValueError(f"Codes and scales are not all of {fmt}; use read_parts.")
    return read_parts(packed, fmt)[:2]


def join_parts(pieces: Sequence[Parts], fmt: RowFormat) -> Parts:
    """Put pieces side by side. Where their tensor scales differ, a row takes the coarsest."""
    codes, scales, tensor_scales, offsets = zip(*pieces, strict=True)
    common = None
    if fmt.has_tensor_scale:
        own = torch.cat(tensor_scales, 1)
        used = torch.stack([each.any(1) for each in scales], 1)
        used |= ~used.any(1, keepdim=True)
        common = own.gather(1, (as_factors(own, fmt) * used).argmax(1, keepdim=True))
        pairs = zip(scales, tensor_scales, strict=True)
        scales = tuple(rebased(each, old, common, fmt) for each, old in pairs)
    joined = torch.cat(offsets, 1) if fmt.offsets else None
    return Parts(torch.cat(codes, 1), torch.cat(scales, 1), common, joined)


def largest_factor(packed: Tensor, fmt: RowFormat) -> Tensor:
    """The coarsest of the rows' tensor scales, as a multiplier."""
    tensor_scales = read_tensor_scales(packed, fmt)
    assert tensor_scales is not None
    return as_factors(tensor_scales, fmt).amax()


def rebase_(packed: Tensor, fmt: RowFormat, factor: Tensor | float) -> None:
    """Give every row the tensor scale that multiplies by `factor`, at least `largest_factor`."""
    for rows in packed.split(ceil_div(_DEFAULT_CHUNK, fmt.blocks)):
        old = read_tensor_scales(rows, fmt)
        assert old is not None
        new = as_factors(torch.zeros_like(old) + factor, fmt)
        scales = rebased(read_scales(rows, fmt), old, new, fmt)
        write_tail(rows, fmt, scales, new, read_offsets(rows, fmt))


def _reciprocal(scale_bits: Tensor) -> Tensor:
    # `number / tensor` would round twice.
    scale = scale_bits.view(torch.float32)
    return torch.full_like(scale, tables.UNIT).div_(scale)


def _round_to_index(scaled: Tensor, first: int) -> Tensor:
    return scaled.add_(tables.ROUNDER).view(torch.int32).sub_(tables.ROUNDER_BITS + first)


def _search(blocks: Tensor, centre: Tensor, largest: int) -> Tensor:
    """The neighbour of `centre`, of either sign, with the least squared error."""
    errors = _tables(blocks.device)[1]
    width = min(blocks.shape[1], tables.ERRORS_PER_SUM)
    best, least = centre, torch.full_like(centre, tables.INFINITY).view(torch.float32)
    for offset in tables.NEIGHBOURS:
        bits = centre + (largest - centre).clamp_(max=offset * tables.STEP)
        index = _round_to_index(blocks * _reciprocal(bits), -tables.REACH)
        sums = _lookup(errors, index).unflatten(1, (-1, width)).sum(2, dtype=torch.int32)
        # The scale without the centre's exponent, so that its square cannot overflow.
        relative = (bits - (centre & tables.INFINITY) + (127 << 23)).view(torch.float32)
        for sign, half in ((0, sums & 0xFFFF), (-(1 << 31), sums >> 16 & 0xFFFF)):
            error = half.sum(1, keepdim=True).float() * (relative * relative)
            best = torch.where(error < least, bits | sign, best)
            least = torch.minimum(error, least)
    return best


def _fit_table(blocks: Tensor, fmt: RowFormat, largest: int) -> tuple[Tensor, Tensor]:
    """Codes and scales for a table other than NF4, under the scales of versions 1 and 2.

    The peak is tried on each of the table's larger values, which is where the tools that write
    these formats put it. So writing a weight's own values back keeps them.
    """
    values, codes_in_order = blocks.new_tensor(fmt.values).sort(stable=True)
    edges = (values[1:] + values[:-1]) / 2
    peak = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    best_codes = torch.full_like(blocks, ZERO_CODE, dtype=torch.uint8)
    best_scales, least = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for value in (v for v in fmt.values if abs(v) >= 3):
        bits = (peak / value).abs().view(torch.int32)
        bits = (bits + tables.STEP // 2) & -tables.STEP if fmt.double_quant else bits
        # Eight times the scale has to be finite too.
        bits = bits.clamp(tables.SMALLEST_SCALE, largest - (3 << 23))
        scales = bits.view(torch.float32).copysign(peak * value)
        nearest = torch.bucketize(blocks / scales, edges)
        error = ((values[nearest] * scales - blocks) / peak).square().sum(1, keepdim=True)
        better = error < least  # Never for a block of zeros, whose error is NaN.
        best_codes = torch.where(better, codes_in_order[nearest].byte(), best_codes)
        best_scales, least = torch.where(better, scales, best_scales), error.minimum(least)
    return best_codes, best_scales


def _quantize_blocks(blocks: Tensor, fmt: RowFormat, largest: int) -> tuple[Tensor, Tensor] | None:
    peak = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(1, keepdim=True)
    if peak.max() >= tables.INFINITY:
        return None
    if fmt.table != "nf4":
        return _fit_table(blocks, fmt, largest)
    bits = (peak + tables.STEP // 2) & -tables.STEP if fmt.double_quant else peak
    bits = bits.clamp(tables.SMALLEST_SCALE, largest)
    if fmt.search:
        bits = _search(blocks, bits, largest)
    scaled = blocks * _reciprocal(bits)
    cell = _round_to_index(scaled / tables.CELL, -tables.REACH // tables.CELL)
    threshold = _lookup(_tables(blocks.device)[0], cell)
    codes = threshold.to(torch.uint8).bitwise_and_(15).add_(scaled > threshold.view(torch.float32))
    return codes, bits.masked_fill(peak == 0, 0).view(torch.float32)


def _quantize_served(dense: Tensor, fmt: RowFormat) -> Tensor | None:
    packed = dense.new_empty(len(dense), fmt.row_bytes, dtype=torch.uint8)
    for rows in row_chunks(dense, fmt):
        some = dense[rows]
        blocks = pad_to(some.float(), fmt.block_size).contiguous().unflatten(1, (fmt.blocks, -1))
        if not blocks.abs().amax().isfinite():
            return None
        own = search.tensor_scales_for(some, fmt)
        scales = search.best_scales(blocks, fmt, dense.dtype, own)
        if scales.isnan().any():
            raise ValueError(
                f"Cannot quantize a weight of {float(blocks.abs().amax()):.3g} to {fmt.table}, "
                f"whose scales are {fmt.scale_type}. Use table='nf4', or keep it dense."
            )
        codes = search.nearest_codes(blocks, with_tensor_scale(scales, own, fmt), fmt.table)
        packed[rows, : fmt.scales_offset] = _pack_codes(codes.flatten(1)[:, : fmt.columns])
        write_tail(packed[rows], fmt, scales, own)
    return packed


def quantize(dense: Tensor, fmt: RowFormat) -> Tensor | None:
    """Pack a matrix with at least one weight, each row alone. None if it holds NaN or Inf."""
    if fmt.scale_type:
        return _quantize_served(dense, fmt)
    packed = dense.new_empty(len(dense), fmt.row_bytes, dtype=torch.uint8)
    largest = tables.largest_scale(dense.dtype, fmt.double_quant)
    for rows in row_chunks(dense, fmt):
        count = len(packed[rows])
        scales = dense.new_empty(count, fmt.blocks, dtype=torch.float32)
        for columns, code_bytes, blocks in _block_chunks(fmt, dense.device):
            part = dense[rows, columns]
            padded = pad_to(part.float(), fmt.block_size).contiguous()
            result = _quantize_blocks(padded.view(-1, fmt.block_size), fmt, largest)
            if result is None:
                return None
            packed[rows, code_bytes] = _pack_codes(result[0].view(count, -1)[:, : part.shape[1]])
            scales[:, blocks] = result[1].view(count, -1)
        write_scales(packed[rows], scales, fmt)
    return packed


def dequantize(packed: Tensor, fmt: RowFormat, dtype: torch.dtype) -> Tensor:
    """Decode a packed matrix with at least one weight."""
    dense = packed.new_empty(len(packed), fmt.columns, dtype=dtype)
    pairs = _pairs(packed.device, fmt.table)
    # Scales are few, so they are decoded for many chunks at once.
    step = ceil_div(_DEFAULT_CHUNK, fmt.columns)
    for some_packed, some_dense in zip(packed.split(step), dense.split(step), strict=True):
        scales, offsets = read_scales(some_packed, fmt), read_offsets(some_packed, fmt)
        scales = with_tensor_scale(scales, read_tensor_scales(some_packed, fmt), fmt).unsqueeze(2)
        for rows in row_chunks(some_packed, fmt):
            for columns, code_bytes, blocks in _block_chunks(fmt, packed.device):
                index = _swap_run_order(some_packed[rows, code_bytes]).int()
                values = _lookup(pairs, index).view(torch.float32)
                if offsets is not None:
                    spread = offsets[rows, blocks].repeat_interleave(fmt.block_size, 1)
                    width = min(values.shape[1], spread.shape[1])
                    values[:, :width] -= spread[:, :width]
                _scale_into(some_dense[rows, columns], values, scales[rows, blocks], fmt)
    return dense


def _scale_into(out: Tensor, values: Tensor, scales: Tensor, fmt: RowFormat) -> None:
    width, shape = out.shape[1], (-1, fmt.block_size)
    values = pad_to(values[:, :width], fmt.block_size).unflatten(1, shape)
    if width % fmt.block_size == 0 and out.dtype == torch.float32:
        torch.mul(values, scales, out=out.unflatten(1, shape))
    else:
        out.copy_(values.mul_(scales).flatten(1)[:, :width])
