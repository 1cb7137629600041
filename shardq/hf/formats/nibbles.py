"""Published 4-bit weights, which go into packed rows with their own codes and scales."""

from __future__ import annotations

import math
import warnings

import torch

from shardq.format import RowFormat
from shardq.hf.formats.files import Span, Stored
from shardq.hf.formats.matrices import Matrix
from shardq.hf.formats.scales import Scales
from shardq.kernels.reference import Parts, pack_rows, write_parts
from shardq.tensor.packing import Packing

# For each table, the code of each nibble. E2M1 is a sign and a magnitude; INT4 is offset by 8.
_CODES = {"fp4": (7, *range(9, 16), 8, *range(6, -1, -1)), "int4": (15, *range(15))}


class Nibbles(Matrix):
    """Two weights a byte, the earlier in the low nibble. `divisor` divides all the scales."""

    quantized = True
    packing: Packing

    def __init__(
        self,
        codes: Stored,
        shape: tuple[int, ...],
        scales: Scales,
        packing: Packing,
        divisor: Stored | None = None,
    ) -> None:
        self.codes, self.shape, self.scales = codes, shape, scales
        self.packing, self.divisor = packing, divisor

    def spans(self, start: int, stop: int) -> list[Span]:
        size = self.codes.nbytes // math.prod(self.shape[:-1])
        spans = [self.codes.span(start * size, stop * size), self.scales.span(start, stop)]
        return [*spans, self.divisor.span()] if self.divisor else spans

    def _decode(
        self, data: list[torch.Tensor], start: int, stop: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A code for each weight, and a float32 scale for each tile, divided by the divisor."""
        order = _CODES[self.packing.table]
        pairs = data[0].new_tensor([(low, high) for high in order for low in order])
        codes = pairs.view(torch.int16).flatten().index_select(0, data[0].int()).view(torch.uint8)
        scales = self.scales.of_rows(data[1], start, stop)
        if self.divisor:
            scales /= data[2].view(self.divisor.dtype).float()
        if not (8 * scales).isfinite().all():
            raise ValueError(
                f"{self.scales.stored.name} holds NaN or Inf. Download the checkpoint again."
            )
        return codes.view(stop - start, -1)[:, : self.shape[-1]], scales

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        codes, scales = self._decode(data, start, stop)
        table = scales.new_tensor(self.packing.row_format(self.shape).values)
        return table[codes.int()].mul_(self.scales.spread(scales))

    def fits(self, row_format: RowFormat) -> bool:
        width = self.scales.width
        return (
            row_format.table == self.packing.table
            and (width % row_format.block_size == 0 or width == self.shape[-1])
            and (self.packing.double_quant or not row_format.double_quant)
            and row_format.scale_type in (None, self.packing.scale_type)
            and not row_format.offsets
        )

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        codes, scales = self._decode(data, start, stop)
        if self.divisor and row_format.has_tensor_scale:
            undivided = self.scales.of_rows(data[1], start, stop)
            return write_parts(
                Parts(codes, undivided, data[2].view(self.divisor.dtype)), row_format
            )
        scales = self.scales.spread(scales, row_format.block_size)
        if not row_format.double_quant:
            return pack_rows(codes, scales, row_format)
        # A block of zeros may have any scale, and would use up one of its row's windows.
        is_zero = (codes == _CODES["fp4"][0]) | (codes == _CODES["fp4"][8])
        scales[is_zero.unflatten(1, (-1, row_format.block_size)).all(2)] = 0
        try:
            return pack_rows(codes, scales, row_format)
        except ValueError:
            warnings.warn(
                f"{self.codes.name} has blocks under 2^-14 of their row's largest, too far apart "
                "for 8-bit scales, and they are held as zeros. from_pretrained(..., "
                "double_quant=False) keeps them, in 5 bits a weight.",
                stacklevel=1,
            )
            return pack_rows(codes, scales, row_format, exactly=False)
