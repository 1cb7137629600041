"""Moving stored rows into a rank's shards, through a few small buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from transformers.utils.logging import tqdm

from shardq import _world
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
class Piece:
    """Rows `start` to `stop` of `matrix`, which go to `shard` from its row `row` on."""

    name: str
    matrix: Matrix
    start: int
    stop: int
    shard: torch.Tensor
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
    shard = shards.local(tensor).mT if entry.transposed else shards.local(tensor)
    if shard.numel() == 0:
        return
    rows, columns = as_matrix(tuple(shard.shape))
    first = shards.first_index(tensor) * (rows // shard.shape[0]) if shard.dim() else 0
    step = max(1, PIECE_ELEMENTS // columns)
    offset = 0
    for matrix in entry.parts:
        count = as_matrix(matrix.shape)[0]
        stop = min(first + rows - offset, count)
        for start in range(max(first - offset, 0), stop, step):
            yield Piece(name, matrix, start, min(start + step, stop), shard, offset + start - first)
        offset += count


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
    homes = [device or piece.shard.device for piece in work]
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
    matrix, shard, rows = piece.matrix, piece.shard, (piece.start, piece.stop)
    place = slice(piece.row, piece.row + piece.stop - piece.start)
    if _is_crosswise(shard):
        _write_across(shard, piece.row, matrix.values(data, *rows).to(device), unfinished)
    elif not isinstance(shard, NF4Tensor):
        shard.view(as_matrix(tuple(shard.shape)))[place].copy_(matrix.values(data, *rows))
    elif matrix.fits(shard.row_format):
        shard.packed[place].copy_(matrix.packed(data, *rows, shard.row_format))
    else:
        # Rounded to the model's dtype first, as if the dense model had been loaded.
        values = matrix.values(data, *rows).to(device, shard.dtype)
        shard.packed[place].copy_(ops.quantize(values, shard.row_format))


def _write_across(
    stack: torch.Tensor, row: int, values: torch.Tensor, unfinished: list[torch.Tensor]
) -> None:
    """Blocks cross the file's rows, so an expert waits in `unfinished` until it is whole."""
    height = stack.shape[1]
    while len(values):
        expert, first = divmod(row, height)
        some, values = values[: height - first], values[height - first :]
        row += len(some)
        if first == 0:
            unfinished[:] = [some.new_empty(stack.shape[:0:-1], dtype=stack.dtype)]
        unfinished[0][:, first : first + len(some)] = some.T
        if row % height == 0:
            target, whole = stack[expert].T, unfinished.pop()
            if isinstance(target, NF4Tensor):
                whole, target = ops.quantize(whole, target.row_format), target.packed
            target.copy_(whole)
