"""Launching the fused matmuls, which decode the weight in registers and never write it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import triton
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels import Product
from shardq.kernels.triton.dequantize import kernel_for as dequantize_kernel_for
from shardq.kernels.triton.launch import Kernel, aligned, allocator, device_tables, layout_constants
from shardq.kernels.triton.matmul_adapter import down_kernel
from shardq.kernels.triton.matmul_narrow import narrow_kernel
from shardq.kernels.triton.matmul_wide import sum_kernel, wide_kernel
from shardq.kernels.triton.tiles import Card, Tile, card_of, tiles_for
from shardq.kernels.twins import give_way

_SUMS = 512
# Up to so many tokens in a tile, `down_kernel` is faster than cuBLAS.
_FEW_TOKENS = 16
_failures: list[str] = []


class Matmul:
    """The launches for one tile, weight shape, dtype and device."""

    def __init__(
        self,
        tile: Tile,
        card: Card,
        fmt: RowFormat,
        rows: int,
        bias: bool,
        dtype: torch.dtype,
        device: torch.device,
        rank: int = 0,
    ) -> None:
        self.tile, self.rows, self.dtype, self.device = tile, rows, dtype, device
        self.table = device_tables(device, fmt.table).byte_planes[dtype]
        constants = layout_constants(fmt) | {
            "ROWS": rows,
            "BIAS": bias and tile.splits == 1,
            "RANK": rank,
            "TILE_TOKENS": tile.tokens,
            "TILE_ROWS": tile.rows,
            "DEPTH": tile.depth,
        }
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        self.rank, self.project = rank, None
        if rank and tile.tokens <= _FEW_TOKENS:
            width = min(triton.next_power_of_2(fmt.columns), 4096)
            sizes = {"COLUMNS": fmt.columns, "RANK": rank, "TILE": width}
            self.project = Kernel(down_kernel, device, sizes, num_warps=8)
            options["launch_pdl"] = card.warp_groups  # See [Note: dependent launch].
        if tile.narrow:
            if tile.tokens <= 8 and tile.rows <= 16:  # Larger tiles would spill.
                options["maxnreg"] = 128  # so that 16 warps fit on a processor
            function, extra = narrow_kernel, {"WARPS": tile.warps}
        else:
            adjacent = 2 if card.warp_groups and tile.tokens >= 16 else 4
            function = wide_kernel
            extra = {
                "SPLITS": tile.splits,
                "ADJACENT": adjacent,
                "TENSOR_MEMORY": card.tensor_memory,
            }
        self.multiply = Kernel(function, device, constants | extra, **options)
        sums = {"ROWS": rows, "BIAS": bias, "SPLITS": tile.splits, "TILE": _SUMS}
        self.add = Kernel(sum_kernel, device, sums, num_warps=4)

    def compile(self, load: bool = False) -> None:
        dtype, split = self.dtype, self.tile.splits > 1
        result = torch.float32 if split else dtype
        self.multiply.compile(dtype, torch.uint8, torch.int32, *[dtype] * 3, result, load=load)
        if self.project:
            self.project.compile(*[dtype] * 3, load=load)
        if split:
            self.add.compile(torch.float32, dtype, dtype, load=load)

    @functools.cached_property
    def builds(self) -> bool:
        """Whether the kernels compile and fit on the card. The first that does not is reported."""
        try:
            self.compile(load=True)
        except Exception as error:  # noqa: BLE001  (Triton's failures have no common class)
            if not _failures:
                give_way(
                    error,
                    f"Triton {triton.__version__} cannot build a fused NF4 matmul for "
                    f"{self.device} ({error!r:.300}). Such products decode the weight and then "
                    "multiply, which is slower for small batches. Another Triton may build it.",
                )
                _failures.append(repr(error))
            return False
        return True

    def bind(self, input_shape: Sequence[int]) -> Product:
        """The product for inputs of this shape. With a rank, it also takes `down` and `up`."""
        multiply, add, table, splits = self.multiply, self.add, self.table, self.tile.splits
        tokens, shape = math.prod(input_shape[:-1]), (*input_shape[:-1], self.rows)
        grid = (ceil_div(self.rows, self.tile.rows), ceil_div(tokens, self.tile.tokens), splits)
        sum_grid = (ceil_div(self.rows, _SUMS), tokens, 1)
        new_output = allocator(shape, self.dtype, self.device)
        new_parts = allocator((splits, *shape), torch.float32, self.device)

        def adapter(input: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            if self.project is None:
                return input @ down.T, aligned(up)
            narrow, up = input.new_empty(tokens, self.rank), aligned(up)
            self.project.launch((self.rank, tokens, 1), (input, aligned(down), narrow), 0)
            return narrow, up

        def product(input: Tensor, packed: Tensor, bias: Tensor | None, *factors: Tensor) -> Tensor:
            input, packed = aligned(input), aligned(packed)
            bias = input if bias is None else aligned(bias)  # unread without BIAS
            narrow, up = adapter(input, *factors) if factors else (input, input)  # or RANK
            if splits == 1:
                output = new_output()
                multiply.launch(grid, (input, packed, table, bias, narrow, up, output), tokens)
                return output
            parts = new_parts()
            multiply.launch(grid, (input, packed, table, bias, narrow, up, parts), tokens)
            output = new_output()
            add.launch(sum_grid, (parts, bias, output), tokens)
            return output

        return product


@functools.cache
def _plan(
    fmt: RowFormat, rows: int, bias: bool, dtype: torch.dtype, device: torch.device, rank: int
) -> list[tuple[int, Matmul]]:
    """Compile for every token count at once, so that a new count never stalls a run."""
    card = card_of(device)
    plan = [
        (limit, Matmul(tile, card, fmt, rows, bias, dtype, device, rank))
        for limit, tile in tiles_for(card, rows, fmt)
    ]
    # Failures wait for `builds`. Triton 3.6 would stay in this mode for good if it raised one.
    with (
        suppress(Exception),
        ThreadPoolExecutor(4) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for _, matmul in plan:
            matmul.compile()
        dequantize_kernel_for(fmt, dtype, device, False).compile(torch.uint8, torch.float32, dtype)
    return plan


def fused_linear(
    input_shape: Sequence[int],
    fmt: RowFormat,
    rows: int,
    bias: bool,
    dtype: torch.dtype,
    device: torch.device,
    rank: int = 0,
) -> Product | None:
    """The fused product, or None where dequantizing and calling cuBLAS is faster or must do."""
    for limit, matmul in _plan(fmt, rows, bias, dtype, device, rank):
        if math.prod(input_shape[:-1]) <= limit:
            return matmul.bind(input_shape) if matmul.builds else None
    return None
