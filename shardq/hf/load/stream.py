"""Moving stored rows into a rank's shards, through a few small buffers."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from transformers.utils.logging import tqdm

from shardq import _world
from shardq.format import RowFormat
from shardq.hf.formats.files import Span
from shardq.hf.formats.matrices import Matrix, as_matrix
from shardq.hf.load.catalog import Entry
from shardq.kernels import ops
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

# 32 MiB of 16-bit weights a piece, so the readers' buffers come to 256 MiB on each side.
PIECE_ELEMENTS = 1 << 24
READERS = 8
_ALIGNMENT = 256


@dataclass
class Part:
    """A rank's shard and its place in the whole tensor, with dimensions in the file's order.

    Rows are read whole, and quantized whole before they are cut: a row's scales share their
    exponents, so only then does every placement get the same values.
    """

    shard: torch.Tensor
    offsets: tuple[int, ...]
    whole: tuple[int, ...]

    def along(self, dim: int) -> slice:
        return slice(self.offsets[dim], self.offsets[dim] + self.shard.shape[dim])

    def runs(self) -> Iterator[range]:
        """The stored rows that the shard needs, in order."""
        spans = [range(length)[self.along(dim)] for dim, length in enumerate(self.whole[:-1])]
        if _is_crosswise(self.shard):
            spans[-1] = range(self.whole[-2])
        cut = max((dim for dim, span in enumerate(spans) if len(span) < self.whole[dim]), default=0)
        strides = [math.prod(self.whole[dim + 1 : -1]) for dim in range(cut + 1)]
        for index in itertools.product(*spans[:cut], spans[cut][:1]):
            first = sum(i * stride for i, stride in zip(index, strides, strict=True))
            yield range(first, first + len(spans[cut]) * strides[cut])


@dataclass
class Piece:
    """Rows `start` to `stop` of `matrix`, which go to `part` from row `row` of its reads on."""

    name: str
    matrix: Matrix
    start: int
    stop: int
    part: Part
    row: int

    def layout(self) -> tuple[list[tuple[Span, slice]], int]:
        """Where each span goes in a buffer, and the size of that buffer."""
        places, end = [], 0
        for span in self.matrix.spans(self.start, self.stop):
            places.append((span, slice(end, end + span.length)))
            end += -(-span.length // _ALIGNMENT) * _ALIGNMENT
        return places, end


def pieces(name: str, entry: Entry, tensor: torch.Tensor) -> Iterator[Piece]:
    """The reads that fill this rank's part of `tensor`."""
    part = Part(shards.local(tensor), shards.offsets(tensor), tuple(tensor.shape))
    if part.shard.numel() == 0:
        return
    if entry.transposed:
        part = Part(part.shard.mT, *((*s[:-2], s[-1], s[-2]) for s in (part.offsets, part.whole)))
    elif tensor.dim() < 2:
        part = Part(part.shard.view(-1, 1), (sum(part.offsets), 0), as_matrix(part.whole))
    step, row = max(1, PIECE_ELEMENTS // part.whole[-1]), 0
    edges = [0, *itertools.accumulate(as_matrix(matrix.shape)[0] for matrix in entry.parts)]
    for run in part.runs():
        while run:
            index = bisect.bisect(edges, run.start) - 1
            start, count = (
                run.start - edges[index],
                min(len(run), step, edges[index + 1] - run.start),
            )
            yield Piece(name, entry.parts[index], start, start + count, part, row)
            run, row = run[count:], row + count


class _Reader:
    """Buffers for one piece at a time. Reading and uploading overlap the work on other pieces."""

    def __init__(self, size: int, gpu: torch.device | None) -> None:
        self.host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(gpu))
        self.uploaded = torch.empty_like(self.host, device=gpu) if gpu else self.host
        self.stream = torch.cuda.Stream(gpu) if gpu else None

    def start(self, pool: ThreadPoolExecutor, piece: Piece) -> Future[torch.Tensor]:
        if self.stream is not None:
            # Kernels may still be reading the last piece.
            self.stream.wait_stream(torch.cuda.current_stream(self.uploaded.device))
        return pool.submit(self._read, piece)

    def _read(self, piece: Piece) -> torch.Tensor:
        places, size = piece.layout()
        for span, place in places:
            span.read_into(self.host[place])
        if self.stream is not None:
            with torch.cuda.device(self.uploaded.device), torch.cuda.stream(self.stream):
                self.uploaded[:size].copy_(self.host[:size])
        return self.uploaded[:size]


def transfer(work: list[Piece], device: torch.device | None) -> None:
    """Read ahead in threads, and decode or quantize on `device` (by default, each shard's)."""
    sizes = [piece.layout()[1] for piece in work]
    homes = [device or piece.part.shard.device for piece in work]
    gpu = next((home for home in homes if home.type == "cuda"), None)
    progress = tqdm(
        total=sum(sizes),
        desc="Loading weights",
        unit="B",
        unit_scale=True,
        disable=_world.rank() > 0,
    )
    # The readers' threads could not write to buffers made under inference_mode.
    with torch.inference_mode(False):
        readers = [_Reader(max(sizes), gpu) for _ in work[:READERS]]
    unfinished: list[torch.Tensor] = []
    with progress, ThreadPoolExecutor(READERS) as pool:
        reads = deque(r.start(pool, piece) for r, piece in zip(readers, work, strict=False))
        for index, (piece, home) in enumerate(zip(work, homes, strict=True)):
            data = reads.popleft().result().to(home)
            try:
                _write(piece, [data[place] for _, place in piece.layout()[0]], home, unfinished)
            except ValueError as error:
                raise ValueError(f"Cannot load {piece.name}: {error}") from error
            if index + READERS < len(work):
                reads.append(readers[index % READERS].start(pool, work[index + READERS]))
            progress.update(sizes[index])


def _is_crosswise(shard: torch.Tensor) -> bool:
    """Whether the stack keeps as columns what the file has as rows."""
    if isinstance(shard, NF4Tensor):
        return shard._form == "transposed"
    return shard.dim() == 3 and not shard.is_contiguous()


def _write(
    piece: Piece, data: list[torch.Tensor], device: torch.device, unfinished: list[torch.Tensor]
) -> None:
    matrix, part, rows = piece.matrix, piece.part, (piece.start, piece.stop)
    shard, place = part.shard, slice(piece.row, piece.row + piece.stop - piece.start)
    if _is_crosswise(shard):
        values = matrix.values(data, *rows)[:, part.along(-1)]
        _write_across(part, piece.row, values.to(device), unfinished)
    elif not isinstance(shard, NF4Tensor):
        values = matrix.values(data, *rows).reshape(-1, part.whole[-1])
        shard.view(as_matrix(tuple(shard.shape)))[place].copy_(values[:, part.along(-1)])
    else:
        fmt = shard.row_format.with_columns(part.whole[-1])
        if matrix.fits(fmt):
            packed = matrix.packed(data, *rows, fmt)
        else:
            # Rounded to the model's dtype first, as if the dense model had been loaded.
            packed = ops.quantize(matrix.values(data, *rows).to(device, shard.dtype), fmt)
        shard.packed[place].copy_(_some_columns(packed, fmt, part.along(-1)))


def _some_columns(packed: torch.Tensor, fmt: RowFormat, columns: slice) -> torch.Tensor:
    if columns == slice(0, fmt.columns):
        return packed
    window = columns.start, columns.stop - columns.start
    return NF4Tensor(packed, fmt, torch.float32, window=window).packed


def _write_across(
    part: Part, row: int, values: torch.Tensor, unfinished: list[torch.Tensor]
) -> None:
    """Blocks cross the file's rows, so an expert waits in `unfinished` until it is whole."""
    stack, height = part.shard, part.whole[1]
    while len(values):
        expert, first = divmod(row, height)
        some, values = values[: height - first], values[height - first :]
        row += len(some)
        if first == 0:
            unfinished[:] = [some.new_empty(stack.shape[2], height, dtype=stack.dtype)]
        unfinished[0][:, first : first + len(some)] = some.T
        if row % height == 0:
            target, whole = stack[expert].T, unfinished.pop()
            if isinstance(target, NF4Tensor):
                fmt = target.row_format.with_columns(height)
                target.packed.copy_(_some_columns(ops.quantize(whole, fmt), fmt, part.along(1)))
            else:
                target.copy_(whole[:, part.along(1)])
