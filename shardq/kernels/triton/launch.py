"""Launching a kernel with little host work, and the tables that kernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import TABLES, RowFormat
from shardq.kernels import tables
from shardq.kernels.triton.scales import NUMBERS
from shardq.kernels.triton.startup import wait_for_warm_up

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Calling a compiled kernel directly saves about 10 us, but the convention is Triton's own.
# Versions that have not run on a GPU launch through `compiled[grid]` instead.
DIRECT_LAUNCH = triton.__version__.startswith("3.6.") and torch.version.hip is None

Grid = tuple[int, int, int]
Launch = Callable[[Grid, tuple[Tensor, ...], int], None]


class Tables(NamedTuple):
    values: Tensor
    thresholds: Tensor  # This and `errors` are NF4's, for the encoder.
    errors: Tensor
    byte_planes: dict[torch.dtype, Tensor]


@functools.cache
def device_tables(device: torch.device, table: str) -> Tables:
    """Kernels read the 16 values from these, so one compiled kernel serves every table."""

    def byte_planes(dtype: torch.dtype) -> Tensor:
        # Words 0-7: the low bytes of the 16 values, then their high bytes. Words 8-15 repeat
        # them. Words 16-19: `prmt` selectors that sign-extend each byte of a word. Words 20-21:
        # selectors that bring each half of a word to the low end.
        values = torch.tensor(TABLES[table], dtype=torch.float32, device="cpu").to(dtype)
        planes = values.view(torch.uint8).view(16, 2).T.flatten().view(torch.int32)
        selectors = planes.new_tensor([0x8880, 0x9991, 0xAAA2, 0xBBB3, 0x4410, 0x4432])
        return torch.cat([planes, planes, selectors]).to(device)

    return Tables(
        torch.tensor(TABLES[table], dtype=torch.float32, device=device),
        torch.tensor(tables.THRESHOLDS, dtype=torch.int32, device=device),
        torch.tensor(tables.ERRORS, dtype=torch.int32, device=device),
        {dtype: byte_planes(dtype) for dtype in (torch.float16, torch.bfloat16)},
    )


def layout_constants(fmt: RowFormat) -> dict[str, int]:
    """A row's layout. Offsets (`_AT`) are in 32-bit words.

    GROUP_BLOCKS is 0 but for NF4's scale bytes, and SCALE_TYPE is 0 for those and for float32. A
    tensor scale lies at GROUPS_AT. OFFSETS_AT is 0 where there are none.
    """
    return {
        "COLUMNS": fmt.columns,
        "BLOCK": fmt.block_size,
        "GROUP_BLOCKS": min(fmt.scaler_block_size, fmt.blocks) if fmt.double_quant else 0,
        "SCALES_AT": fmt.scales_offset // 4,
        "GROUPS_AT": fmt.groups_offset // 4,
        "ROW_WORDS": fmt.row_bytes // 4,
        "SCALE_TYPE": NUMBERS[fmt.scale_type],
        "OFFSETS_AT": fmt.offsets_offset // 4 if fmt.offsets else 0,
    }


def aligned(tensor: Tensor) -> Tensor:
    """Kernels are compiled for contiguous data that starts on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def allocator(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    strides: tuple[int, ...] | None = None,
) -> Callable[[], Tensor]:
    """`torch.empty` with these arguments, by the shortcut that compiled code takes if it can."""
    shape = tuple(map(int, shape))  # the shortcut refuses NumPy's integers
    strides = strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    public = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    shortcut = torch_internals.allocate_on_current_gpu
    if not shortcut or device.type != "cuda":
        return public
    on_current_device = functools.partial(shortcut, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return on_current_device
    index, current_device = device.index, torch.cuda.current_device
    return lambda: on_current_device() if current_device() == index else public()


class Kernel:
    """One specialisation of a Triton function, for one device and one set of argument dtypes.

    Call `launch(grid, tensors, count)`: aligned tensors, then one count that the function does
    not specialise on.
    """

    def __init__(
        self, function: Any, device: torch.device, constants: dict[str, Any], **options: Any
    ) -> None:
        wait_for_warm_up()
        self.function, self.device, self.constants = function, device, constants
        # A fused multiply-add would round differently from the reference.
        self.options = options | {"enable_fp_fusion": False}
        self.launch: Launch = self._launch_through_triton

    def compile(self, *dtypes: torch.dtype, load: bool = False) -> None:
        """Compile without launching, for tensors of these dtypes.

        With `load`, also put the kernel on the card, which raises if it needs more than is there.
        """
        if not INTERPRETED:
            with torch.cuda.device(self.device):
                settings = self.constants | self.options
                compiled = self.function.warmup(*dtypes, 2, grid=(1,), **settings)
                if load:
                    _ = compiled.run  # Triton loads a kernel when its launcher is first asked for.

    def _launch_through_triton(self, grid: Grid, tensors: tuple[Tensor, ...], count: int) -> None:
        if not all(map(Tensor.data_ptr, tensors)):
            raise RuntimeError(
                "A tensor given to an NF4 kernel has no storage. Under fully_shard, use a weight "
                "only inside its module's forward, or after unshard()."
            )
        with torch.cuda.device_of(tensors[0]):
            compiled = self.function[grid](*tensors, count, **self.constants, **self.options)
        if not INTERPRETED and count < 2**31:
            shorten = self._direct_launch if DIRECT_LAUNCH else self._compiled_launch
            self.launch = shorten(compiled, len(tensors) + 1)

    def _compiled_launch(self, compiled: Any, arguments: int) -> Launch:
        """`compiled[grid](...)`, which skips Triton's search for the specialisation."""
        on_grid, index = compiled.__getitem__, self.device.index  # by name: it may be a proxy
        constants = [self.constants[name] for name in self.function.arg_names[arguments:]]
        one_gpu, current_device = torch.cuda.device_count() == 1, torch.cuda.current_device

        def launch(grid: Grid, tensors: tuple[Tensor, ...], count: int) -> None:
            stored = all(map(Tensor.data_ptr, tensors))
            if count < 2**31 and stored and (one_gpu or current_device() == index):
                on_grid(grid)(*tensors, count, *constants)
            else:
                self._launch_through_triton(grid, tensors, count)

        return launch

    def _direct_launch(self, compiled: Any, arguments: int) -> Launch:
        launcher, index = compiled.run, self.device.index
        if launcher.global_scratch_size or launcher.profile_scratch_size:
            return self._launch_through_triton
        run, stream = launcher.launch, triton.runtime.driver.active.get_current_stream
        flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
        # No scratch buffers before the metadata, and no hooks after it.
        fixed = (compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None)
        constants = [self.constants[name] for name in self.function.arg_names[arguments:]]
        one_gpu, current_device = torch.cuda.device_count() == 1, torch.cuda.current_device
        address = Tensor.data_ptr

        def launch(grid: Grid, tensors: tuple[Tensor, ...], count: int) -> None:
            pointers = [*map(address, tensors)]
            if count < 2**31 and 0 not in pointers and (one_gpu or current_device() == index):
                run(*grid, stream(index), *fixed, *pointers, count, *constants)
            else:
                self._launch_through_triton(grid, tensors, count)

        return launch
