"""GPTQ's and AWQ's files: a weight is `(P.qweight - P.qzeros) * P.scales`, stored inputs first.

Both put eight nibbles in an int32. GPTQ joins eight inputs of `qweight`, and AWQ eight outputs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from shardq.format import TABLES, RowFormat, ceil_div
from shardq.hf.formats import schemes
from shardq.hf.formats.files import Span, Stored
from shardq.hf.formats.matrices import Matrix
from shardq.kernels.reference import Parts, write_parts

_MIDDLE = 8  # The zero point of a symmetric group.
_CODES = [TABLES["int4"].index(nibble - _MIDDLE) for nibble in range(16)]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight outputs lies in it.
_PARTS = ("qweight", "qzeros", "scales", "g_idx")


@dataclass(frozen=True)
class _Strided(Span):
    """`width` bytes out of every `stride`."""

    width: int
    stride: int

    def read_into(self, buffer: torch.Tensor) -> None:
        view = buffer.numpy().data
        with open(self.path, "rb", buffering=0) as file:
            for line, at in enumerate(range(0, self.length, self.width)):
                file.seek(self.offset + line * self.stride)
                if file.readinto(view[at : at + self.width]) != self.width:
                    raise OSError(f"{self.path} is cut short. Download or copy it again.")


def _columns(stored: Stored, start: int, stop: int) -> Span:
    lines, columns = stored.shape
    if stop - start == columns:
        return stored.span()
    size = stored.dtype.itemsize
    width = (stop - start) * size
    return _Strided(stored.path, stored.offset + start * size, lines * width, width, columns * size)


def _nibbles(data: torch.Tensor, lines: int) -> torch.Tensor:
    """The bytes of int32 words as (lines, words, 8), the lowest nibble first."""
    return torch.stack([data & 15, data >> 4], -1).view(lines, -1, 8)


class ZeroPoints(Matrix):
    quantized = True

    def __init__(self, parts: dict[str, Stored], scheme: schemes.Published) -> None:
        self.codes, self.zeros, self.scales = (parts[name] for name in _PARTS[:3])
        self.groups, self.layout = parts.get("g_idx"), scheme.layout
        count, rows = (*self.scales.shape, 0, 0)[:2]
        lines = (*self.codes.shape, 0)[0]
        columns = lines if self.layout == "awq" else 8 * lines
        sizes = (group.tile[1] if group.tile else columns for group in scheme.groups)
        self.width = next((n for n in sizes if n and ceil_div(columns, n) == count), 0)
        if not (
            self.width
            and self.codes.dtype == self.zeros.dtype == torch.int32
            and self.codes.shape == (lines, rows / 8 if self.layout == "awq" else rows)
            and self.zeros.shape == (count, rows / 8)
        ):
            shapes = ", ".join(f"{name} {part.shape}" for name, part in parts.items())
            raise ValueError(
                f"{self.codes.name} and its tensors ({shapes}) are not in 4 bits with the groups "
                "that config.json describes. Restore the config saved with the weights."
            )
        self.shape = rows, columns
        usual = next(
            group.packing
            for group in scheme.groups
            if (group.tile[1] if group.tile else columns) == self.width
        )
        assert usual
        # float32 holds any other type.
        is_half = self.scales.dtype == torch.float16
        self.packing = usual if is_half else replace(usual, scale_type=None)

    def spans(self, start: int, stop: int) -> list[Span]:
        words = start // 8, ceil_div(stop, 8)
        return [
            _columns(self.codes, *(words if self.layout == "awq" else (start, stop))),
            _columns(self.zeros, *words),
            _columns(self.scales, start, stop),
            *([self.groups.span()] if self.groups else []),
        ]

    def _decode(self, data: list[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
        """Each weight's nibble, and each group's zero point and float32 scale."""
        count, own = self.scales.shape[0], slice(start % 8, start % 8 + stop - start)
        words = data[1].view(torch.int32)
        if self.layout == "gptq":  # Its first format takes 1 from each nibble, with a borrow.
            words = words + 0x11111111
        nibbles = _nibbles(data[0], self.codes.shape[0])
        zeros = _nibbles(words.view(torch.uint8), count)
        if self.layout == "awq":
            nibbles, zeros = nibbles[..., _AWQ_PLACES].flatten(1)[:, own].T, zeros[..., _AWQ_PLACES]
        else:
            nibbles = nibbles.transpose(0, 1).flatten(1)
        scales = data[2].view(self.scales.dtype).view(count, -1).T.float()
        if not scales.isfinite().all():
            raise ValueError(f"{self.scales.name} holds NaN or Inf. Download the checkpoint again.")
        if self.groups:
            groups = data[3].view(self.groups.dtype)
            if not torch.equal(groups.long(), self._group_of_every(1, groups.device)):
                raise schemes.reordered(f"it holds {self.groups.name}")
        return [nibbles, zeros.flatten(1)[:, own].T.to(torch.int8), scales]

    def _group_of_every(self, step: int, device: torch.device) -> torch.Tensor:
        return torch.arange(0, self.shape[1], step, device=device) // self.width

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        nibbles, zeros, scales = self._decode(data, start, stop)
        groups = self._group_of_every(1, scales.device)
        return scales[:, groups].mul_(nibbles.to(torch.int8) - zeros[:, groups])

    def fits(self, row_format: RowFormat) -> bool:
        assert self.packing
        return (
            row_format.table == "int4"
            and (self.width % row_format.block_size == 0 or self.width >= self.shape[1])
            and not row_format.double_quant
            and row_format.scale_type in (None, self.packing.scale_type)
            and (row_format.offsets or not self.packing.offsets)
        )

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        nibbles, zeros, scales = self._decode(data, start, stop)
        if not row_format.offsets and (zeros != _MIDDLE).any():
            raise ValueError(
                f"{self.zeros.name} holds zero points other than {_MIDDLE}, but config.json says "
                'that the weights are symmetric. Set "sym" to false there, or correct its '
                '"checkpoint_format" (gptq or gptq_v2).'
            )
        groups = self._group_of_every(row_format.block_size, scales.device)
        offsets = zeros[:, groups] - _MIDDLE if row_format.offsets else None
        codes = nibbles.new_tensor(_CODES)[nibbles.int()].contiguous()
        return write_parts(Parts(codes, scales[:, groups], offsets=offsets), row_format)


def take_weights(tensors: dict[str, Stored], scheme: schemes.Published) -> dict[str, ZeroPoints]:
    """Remove the packed tensors from `tensors`, and return their weights."""
    weights = {}
    for stem in [key.removesuffix("qweight") for key in tensors if key.endswith(".qweight")]:
        parts = {end: tensors.pop(stem + end) for end in _PARTS if stem + end in tensors}
        if missing := [end for end in _PARTS[:3] if end not in parts]:
            raise ValueError(
                f"The checkpoint has {stem}qweight but no {stem}{missing[0]}. "
                "Check that the download is whole."
            )
        weights[f"{stem}weight"] = ZeroPoints(parts, scheme)
    if left := next((key for key in tensors if key.endswith(".scales")), None):
        raise schemes.unsupported(f"AWQ with scaled activations (it holds {left})")
    return weights
