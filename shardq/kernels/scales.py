"""Reading and writing what follows a row's codes: its scales, tensor scale and offsets."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RowFormat

LARGEST_E4M3 = 448.0


def pad_to(matrix: Tensor, multiple: int, value: int = 0) -> Tensor:
    missing = -matrix.shape[1] % multiple
    return F.pad(matrix, (0, missing), value=value) if missing else matrix


def _read(packed: Tensor, start: int, count: int, dtype: torch.dtype) -> Tensor:
    section = packed[:, start : start + count * dtype.itemsize]
    copy = section.clone(memory_format=torch.contiguous_format)
    return copy.flatten().view(dtype).view(len(packed), count)


def _write(packed: Tensor, start: int, values: Tensor) -> None:
    section = values.contiguous().unsqueeze(-1).view(torch.uint8).flatten(1)
    packed[:, start : start + section.shape[1]] = section


def _dtype(fmt: RowFormat) -> torch.dtype:
    if fmt.has_tensor_scale:
        return torch.float8_e4m3fn
    return torch.float16 if fmt.scale_type == "float16" else torch.float32


def read_scales(packed: Tensor, fmt: RowFormat) -> Tensor:
    """(rows, blocks) in float32, without the tensor scale."""
    if fmt.double_quant:
        return _read_windowed(packed, fmt)
    if fmt.scale_type == "e8m0":
        exponents = _read(packed, fmt.scales_offset, fmt.blocks, torch.uint8)
        return (exponents.int() << 23).view(torch.float32)
    return _read(packed, fmt.scales_offset, fmt.blocks, _dtype(fmt)).float()


def write_scales(packed: Tensor, scales: Tensor, fmt: RowFormat) -> None:
    """Also clears the rest of the row. Nothing checks that the type holds these scales."""
    packed[:, fmt.scales_offset :] = 0
    if fmt.double_quant:
        _write_windowed(packed, scales, fmt)
    elif fmt.scale_type == "e8m0":
        _write(packed, fmt.scales_offset, (scales.view(torch.int32) >> 23 & 255).byte())
    else:
        # E4M3 scales have no sign, so a negative one does not read back.
        stored = scales.abs() if fmt.has_tensor_scale else scales
        _write(packed, fmt.scales_offset, stored.to(_dtype(fmt)))


def read_tensor_scales(packed: Tensor, fmt: RowFormat) -> Tensor | None:
    """(rows, 1): each row has its own copy."""
    return _read(packed, fmt.groups_offset, 1, torch.float32) if fmt.has_tensor_scale else None


def read_offsets(packed: Tensor, fmt: RowFormat) -> Tensor | None:
    return _read(packed, fmt.offsets_offset, fmt.blocks, torch.int8) if fmt.offsets else None


def write_tail(
    packed: Tensor,
    fmt: RowFormat,
    scales: Tensor,
    tensor_scales: Tensor | None = None,
    offsets: Tensor | None = None,
) -> None:
    """Write everything after the codes."""
    write_scales(packed, scales.contiguous(), fmt)
    if tensor_scales is not None:
        copies = tensor_scales.float().reshape(-1, 1).expand(len(packed), 1)
        _write(packed, fmt.groups_offset, copies)
    if offsets is not None:
        _write(packed, fmt.offsets_offset, offsets.to(torch.int8))


def with_tensor_scale(scales: Tensor, tensor_scales: Tensor | None, fmt: RowFormat) -> Tensor:
    """What a block's values are multiplied by."""
    if tensor_scales is None:
        return scales
    if fmt.scale_type == "e4m3":
        return scales * tensor_scales
    return torch.where(scales == 0, scales, scales / tensor_scales)  # A row of zeros has 0 / 0.


def as_factors(tensor_scales: Tensor, fmt: RowFormat) -> Tensor:
    """Tensor scales as multipliers, or multipliers as tensor scales."""
    if fmt.scale_type == "e4m3":
        return tensor_scales
    return torch.where(tensor_scales == 0, tensor_scales, tensor_scales.reciprocal())


def rebased(scales: Tensor, old: Tensor, new: Tensor, fmt: RowFormat) -> Tensor:
    """E4M3 `scales` under the tensor scale `new`, which is coarser than `old`.

    Between powers of two, only scales that turn subnormal change. They are rounded down, so that
    rebasing in several steps gives the same bytes as in one.
    """
    ratio = old / new if fmt.scale_type == "e4m3" else new / old
    wanted = torch.where((old == new) | (scales == 0), scales, scales * ratio)
    four_bits = (wanted.view(torch.int32) & -(1 << 20)).view(torch.float32)
    return four_bits.mul(2**9).floor_().div_(2**9)


def _write_windowed(packed: Tensor, scales: Tensor, fmt: RowFormat) -> None:
    group = min(fmt.scaler_block_size, fmt.blocks)
    bits = pad_to(scales.view(torch.int32), group).unflatten(1, (-1, group))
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
    packed[:, fmt.groups_offset : fmt.offsets_offset] = torch.cat(bases, 2).flatten(1)


def _read_windowed(packed: Tensor, fmt: RowFormat) -> Tensor:
    start = fmt.scales_offset
    byte = packed[:, start : start + fmt.blocks].int()
    group = torch.arange(fmt.blocks, device=packed.device) // fmt.scaler_block_size
    base = packed[:, fmt.groups_offset : fmt.offsets_offset].gather(1, 4 * group + (byte & 3))
    bits = ((byte & 128) << 24) + (base.int() << 23) + ((byte & 124) << 18)
    return bits.masked_fill_(byte == 0, 0).view(torch.float32)
