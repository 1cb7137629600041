"""The scales that FP8 and 4-bit files keep beside a weight: one for each tile of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from shardq.format import ceil_div
from shardq.hf.formats.files import Span, Stored

# What serving engines use to round activations. Here they stay in 16 bits.
_ACTIVATIONS = ("input", "output", "activation")
_KINDS = ("scale", "zero_point", "global_scale")


class Scales:
    """The scales of a matrix or a stack of `shape`. `tiles` are the sizes that its config names."""

    def __init__(
        self, stored: Stored, shape: tuple[int, ...], tiles: Sequence[tuple[int, int]]
    ) -> None:
        self.stored, (*leading, self.rows, self.columns) = stored, shape
        # One scale may serve a whole stack.
        self.shared = math.prod(stored.shape) == 1
        grid = (1, 1) if self.shared else stored.shape[len(leading) :]
        grid = (*grid, 1, 1)[: max(2, len(grid))]
        # The shapes alone cannot tell a tile's size, since the last one may be short.
        whole = [(self.rows, self.columns), (1, self.columns)]
        fitting = {
            (min(height, self.rows), min(width, self.columns))
            for height, width in (*tiles, *whole)
            if grid == (ceil_div(self.rows, height), ceil_div(self.columns, width))
        }
        if len(fitting) != 1 or not (self.shared or stored.shape[: len(leading)] == (*leading,)):
            raise ValueError(
                f"{stored.name} has shape {stored.shape}, which does not fit a weight of shape "
                f"{shape} in the blocks that config.json describes ({list(tiles) or 'none'}). "
                "Restore the config saved with the weights."
            )
        self.grid, (self.height, self.width) = grid, fitting.pop()

    def _line(self, row: int | torch.Tensor) -> int | torch.Tensor:
        """The row of scales that a row of the weight uses, leading dimensions folded."""
        if self.shared:
            return row * 0
        return row // self.rows * self.grid[0] + row % self.rows // self.height

    def span(self, start: int, stop: int) -> Span:
        size = self.grid[1] * self.stored.dtype.itemsize
        return self.stored.span(int(self._line(start)) * size, int(self._line(stop - 1) + 1) * size)

    def of_rows(self, data: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """From the bytes of `span`, float32 scales: a row of them for each row of the weight."""
        if self.stored.dtype in (torch.uint8, torch.float8_e8m0fnu):  # Bare exponents.
            scales = data.view(torch.float8_e8m0fnu).float()
        else:
            scales = data.view(self.stored.dtype).float()
        lines = self._line(torch.arange(start, stop, device=data.device)) - self._line(start)
        return scales.view(-1, self.grid[1])[lines]

    def spread(self, scales: torch.Tensor, step: int = 1) -> torch.Tensor:
        """The result of `of_rows` at every `step`-th column."""
        return scales[:, torch.arange(0, self.columns, step, device=scales.device) // self.width]


def discard_for_activations(tensors: dict[str, Stored], weight: str) -> None:
    """Remove the scales for the inputs and outputs of the layer that `weight` belongs to."""
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    for name in (f"{stem}{what}_{kind}" for what in _ACTIVATIONS for kind in _KINDS):
        tensors.pop(name, None)
