"""Stored tensors seen as rows, so that any range of rows can be read alone."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardq.format import RowFormat
from shardq.hf.formats.files import Span, Stored
from shardq.tensor.nf4 import from_packed
from shardq.tensor.packing import Packing


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns. A vector is a column, since that is how it is sharded."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


class Matrix(ABC):
    shape: tuple[int, ...]
    quantized = False  # In 4 bits.
    packing: Packing | None = (
        None  # What holds its rows exactly, if a weight should turn into that.
    )

    @abstractmethod
    def spans(self, start: int, stop: int) -> list[Span]:
        """The bytes that rows `start` to `stop` need."""

    @abstractmethod
    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        """Those rows, dense, from the bytes of their spans."""

    def fits(self, row_format: RowFormat) -> bool:
        """Whether `packed` can give the stored values in this format without loss."""
        return False

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        raise NotImplementedError

    def read(self, limit: int | None = None) -> torch.Tensor:
        """The first `limit` rows, or the whole tensor in its own shape."""
        rows = as_matrix(self.shape)[0]
        stop = rows if limit is None else min(rows, limit)
        values = self.values([span.read() for span in self.spans(0, stop)], 0, stop)
        return values.reshape(self.shape) if limit is None else values


class Dense(Matrix):
    def __init__(self, stored: Stored) -> None:
        self.stored, self.shape = stored, stored.shape

    def spans(self, start: int, stop: int) -> list[Span]:
        row_bytes = as_matrix(self.shape)[1] * self.stored.dtype.itemsize
        return [self.stored.span(start * row_bytes, stop * row_bytes)]

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        return data[0].view(self.stored.dtype).view(stop - start, -1)


class Packed(Matrix):
    """A weight that `save_pretrained` wrote as its packed rows."""

    quantized = True

    def __init__(self, stored: Stored, packing: Packing, shape: tuple[int, ...]) -> None:
        """`shape` is the weight's. The rows of a swapped stack are those of its transpose."""
        row_format, self.packing = packing.row_format(shape), packing
        if stored.shape[-1] != row_format.row_bytes:
            raise ValueError(
                f"{stored.name} has rows of {stored.shape[-1]} bytes, but config.json describes "
                f"{row_format.row_bytes} ({row_format}). Restore the config saved with the weights."
            )
        self.stored, self.row_format = stored, row_format
        self.shape = (*stored.shape[:-1], row_format.columns)

    def spans(self, start: int, stop: int) -> list[Span]:
        row_bytes = self.row_format.row_bytes
        return [self.stored.span(start * row_bytes, stop * row_bytes)]

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        packed = self.packed(data, start, stop, self.row_format)
        shape = torch.Size((stop - start, self.row_format.columns))
        return from_packed(packed, shape, torch.float32, self.row_format).dequantize()

    def fits(self, row_format: RowFormat) -> bool:
        return row_format.same_layout(self.row_format)

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        return data[0].view(stop - start, -1)


@dataclass
class Computed(Matrix):
    """A tensor whose rows are not rows of the file, so that it has to be made whole."""

    shape: tuple[int, ...]
    compute: Callable[[], torch.Tensor]
    quantized: bool

    def spans(self, start: int, stop: int) -> list[Span]:
        return []

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        return self.compute().reshape(as_matrix(self.shape))[start:stop]
