"""The kernels in plain torch, for any device. They define what the Triton kernels compute."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RUN, TABLES, ZERO_CODE, RowFormat, ceil_div
from shardq.kernels import tables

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


def _pad_to(matrix: Tensor, multiple: int, value: int = 0) -> Tensor:
    missing = -matrix.shape[1] % multiple
    return F.pad(matrix, (0, missing), value=value) if missing else matrix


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
    codes = _pad_to(codes, RUN, ZERO_CODE)
    return _swap_run_order(codes[:, 0::2] | codes[:, 1::2] << 4)


def _as_words(section: Tensor) -> Tensor:
    return section.clone(memory_format=torch.contiguous_format).flatten().view(torch.int32)


def _as_bytes(words: Tensor) -> Tensor:
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(1)


def _write_scales(packed: Tensor, scales: Tensor, fmt: RowFormat) -> None:
    packed[:, fmt.scales_offset :] = 0
    if not fmt.double_quant:
        packed[:, fmt.scales_offset : fmt.groups_offset] = _as_bytes(scales)
        return
    group = min(fmt.scaler_block_size, fmt.blocks)
    bits = _pad_to(scales.view(torch.int32), group).unflatten(1, (-1, group))
    exponents = bits >> 23 & 255
    encoded = torch.zeros_like(bits)
    bases: list[Tensor] = []
    for window in (3, 2, 1, 0):
        base = (exponents.amax(2, keepdim=True) - 3).clamp_(min=0)
        inside = (exponents >= base) & (exponents > 0)
        byte = bits >> 24 & 128 | (exponents - base) << 5 | bits >> 18 & 28 | window
        encoded = torch.where(inside, byte, encoded)
        exponents = exponents.masked_fill(inside, 0)
        bases.insert(0, base)
    start = fmt.scales_offset
    packed[:, start : start + fmt.blocks] = encoded.flatten(1)[:, : fmt.blocks]
    packed[:, fmt.groups_offset : fmt.padding_offset] = torch.cat(bases, 2).flatten(1)


def _read_scales(packed: Tensor, fmt: RowFormat) -> Tensor:
    start = fmt.scales_offset
    if not fmt.double_quant:
        words = _as_words(packed[:, start : fmt.groups_offset])
        return words.view(len(packed), fmt.blocks).view(torch.float32)
    byte = packed[:, start : start + fmt.blocks].int()
    group = torch.arange(fmt.blocks, device=packed.device) // fmt.scaler_block_size
    base = packed[:, fmt.groups_offset : fmt.padding_offset].gather(1, 4 * group + (byte & 3))
    bits = ((byte & 128) << 24) + (base.int() << 23) + ((byte & 124) << 18)
    return bits.masked_fill_(byte == 0, 0).view(torch.float32)


def pack_rows(codes: Tensor, scales: Tensor, fmt: RowFormat, exactly: bool = True) -> Tensor:
    """Pack uint8 codes (rows, columns) and float32 scales (rows, blocks) without loss.

    Unless `exactly`, a scale that finds no window is stored as zero.
    """
    packed = codes.new_empty(len(codes), fmt.row_bytes)
    if packed.numel() == 0 or packed.is_meta:
        return packed
    packed[:, : fmt.scales_offset] = _pack_codes(codes)
    _write_scales(packed, scales.contiguous(), fmt)
    if exactly and fmt.double_quant and not torch.equal(_read_scales(packed, fmt), scales):
        raise ValueError(
            "These block scales do not fit 8 bits exactly: they are too precise, or too far "
            "apart to share a row. Use double_quant=False."
        )
    return packed


def unpack_rows(packed: Tensor, fmt: RowFormat) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_rows`."""
    if packed.numel() == 0 or packed.is_meta:
        scales = packed.new_empty(len(packed), fmt.blocks, dtype=torch.float32)
        return packed.new_empty(len(packed), fmt.columns), scales
    pairs = _swap_run_order(packed[:, : fmt.scales_offset])
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
    return codes[:, : fmt.columns], _read_scales(packed, fmt)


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
    """Codes and scales for a table other than NF4.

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


def quantize(dense: Tensor, fmt: RowFormat) -> Tensor | None:
    """Pack a matrix with at least one weight. None if it holds NaN or Inf."""
    packed = dense.new_empty(len(dense), fmt.row_bytes, dtype=torch.uint8)
    largest = tables.largest_scale(dense.dtype, fmt.double_quant)
    for rows in row_chunks(dense, fmt):
        count = len(packed[rows])
        scales = dense.new_empty(count, fmt.blocks, dtype=torch.float32)
        for columns, code_bytes, blocks in _block_chunks(fmt, dense.device):
            part = dense[rows, columns]
            padded = _pad_to(part.float(), fmt.block_size).contiguous()
            result = _quantize_blocks(padded.view(-1, fmt.block_size), fmt, largest)
            if result is None:
                return None
            packed[rows, code_bytes] = _pack_codes(result[0].view(count, -1)[:, : part.shape[1]])
            scales[:, blocks] = result[1].view(count, -1)
        _write_scales(packed[rows], scales, fmt)
    return packed


def dequantize(packed: Tensor, fmt: RowFormat, dtype: torch.dtype) -> Tensor:
    """Decode a packed matrix with at least one weight."""
    dense = packed.new_empty(len(packed), fmt.columns, dtype=dtype)
    pairs = _pairs(packed.device, fmt.table)
    # Scales are few, so they are decoded for many chunks at once.
    step = ceil_div(_DEFAULT_CHUNK, fmt.columns)
    for some_packed, some_dense in zip(packed.split(step), dense.split(step), strict=True):
        scales = _read_scales(some_packed, fmt).unsqueeze(2)
        for rows in row_chunks(some_packed, fmt):
            for columns, code_bytes, blocks in _block_chunks(fmt, packed.device):
                index = _swap_run_order(some_packed[rows, code_bytes]).int()
                values = _lookup(pairs, index).view(torch.float32)
                _scale_into(some_dense[rows, columns], values, scales[rows, blocks], fmt)
    return dense


def _scale_into(out: Tensor, values: Tensor, scales: Tensor, fmt: RowFormat) -> None:
    width, shape = out.shape[1], (-1, fmt.block_size)
    values = _pad_to(values[:, :width], fmt.block_size).unflatten(1, shape)
    if width % fmt.block_size == 0 and out.dtype == torch.float32:
        torch.mul(values, scales, out=out.unflatten(1, shape))
    else:
        out.copy_(values.mul_(scales).flatten(1)[:, :width])
