"""How FSDP2 cuts a packed weight: what each rank sends, and how the shards become one weight.

[Note: joined weights] Shards that are equal runs of packed rows, or any along dimension 0, land in
FSDP2's buffer as the whole weight. Other shards do not: padding would lie between their rows, or
each holds some columns in a row format of its own. Those arrive one after another, and are joined
into a second buffer, so that kernels see the same bytes as without sharding.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RUN, RowFormat, ceil_div
from shardq.kernels import reference
from shardq.kernels.scales import read_scales, write_scales
from shardq.tensor.nf4 import NF4Tensor, fold


@dataclass(frozen=True)
class Cut:
    """In the order of the packed rows, so a swapped stack's last two dimensions change places."""

    dim: int
    lengths: tuple[int, ...]  # Of each rank's shard, along `dim`.
    fmt: RowFormat  # Of the whole weight.
    rows_shape: tuple[int, ...]  # Of the whole weight.
    padding: int  # What this rank's packed rows lack along `dim`.
    uneven: bool
    joined: bool  # See [Note: joined weights].

    def payload(self, rows: Tensor) -> tuple[Tensor, int]:
        """What this rank sends, and the dimension to gather it along."""
        if self.padding:
            rows = F.pad(rows, (0, 0) * (rows.dim() - 1 - self.dim) + (0, self.padding))
        return (rows.unsqueeze(0), 0) if self.joined else (rows, self.dim)

    def join(self, gathered: Tensor, out: Tensor) -> None:
        """Write the whole weight's packed rows. Nothing here waits for the GPU."""
        held = [pair for pair in zip(gathered, self.lengths, strict=True) if pair[1]]
        if self.dim < out.dim() - 1:
            torch.cat(
                [rows.narrow(self.dim, 0, length) for rows, length in held], self.dim, out=out
            )
        else:
            parts = [(fold(rows), self.fmt.with_columns(length)) for rows, length in held]
            _join_columns(parts, self.fmt, fold(out))


def cut_of(shard: NF4Tensor, whole: Sequence[int], ranks: int) -> Cut:
    """FSDP2 gives a hook only these, so the dimension is the one in which the shapes differ."""
    return _cut_of(shard._rows.shape, shard._format, shard._swapped, whole, ranks)


@functools.lru_cache(maxsize=1024)
def _cut_of(
    rows: torch.Size, part: RowFormat, swapped: bool, whole: Sequence[int], ranks: int
) -> Cut:
    if swapped:
        whole = (*whole[:-2], whole[-1], whole[-2])
    held = (*rows[:-1], part.columns)
    dim = next((dim for dim, length in enumerate(whole) if held[dim] != length), None)
    if dim is None and ranks > 1 and 1 in whole:
        dim = whole.index(1)  # The first rank has all of it. Any such dimension sends alike.
    elif dim is None:
        dim, ranks = 0, 1
    longest, fmt = ceil_div(whole[dim], ranks), part.with_columns(whole[-1])
    lengths = tuple(len(range(whole[dim])[rank * longest :][:longest]) for rank in range(ranks))
    uneven, columns = lengths[-1] < longest, dim == len(whole) - 1
    padding = (part.with_columns(longest).row_bytes if columns else longest) - rows[dim]
    joined = dim > 0 and (columns or uneven)
    return Cut(dim, lengths, fmt, (*whole[:-1], fmt.row_bytes), padding, uneven, joined)


def _join_columns(parts: list[tuple[Tensor, RowFormat]], fmt: RowFormat, out: Tensor) -> None:
    """As in quantizing the whole weight, a scale that finds no window in its row becomes zero."""
    if parts[0][1].columns % RUN == 0 and not (fmt.has_tensor_scale or fmt.offsets):
        codes = [rows[:, : part.scales_offset] for rows, part in parts]
        torch.cat(codes, 1, out=out[:, : fmt.scales_offset])
        write_scales(out, torch.cat([read_scales(rows, part) for rows, part in parts], 1), fmt)
        return
    for some in reference.row_chunks(out, fmt):  # Blocks of 16 can end in the middle of a run.
        pieces = [reference.read_parts(rows[some], part) for rows, part in parts]
        out[some] = reference.write_parts(reference.join_parts(pieces, fmt), fmt, exactly=False)
