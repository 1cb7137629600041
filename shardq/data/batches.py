"""From samples to tensors.

A *row* holds whole samples, at most `seq_len` tokens in all. A *step* is `batch_size` rows. Both
are fixed by the data and the seed alone. Only then is a step dealt out to the ranks, and a rank's
share cut into *micro-batches*, so neither of those changes what is learned.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from shardq.data.corpus import Corpus, cached
from shardq.data.tokens import Encoded

IGNORED = -100
_OPEN_ROWS = 128
_MOST_HELD_OUT = 500

Row = list[Encoded]


class Rows:
    """Rows of a corpus, mapped from the folder that `arrange` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.corpus = Corpus(folder.parent)
        self.order = np.load(folder / "order.npy", mmap_mode="r")
        self.edges = np.load(folder / "edges.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, row: int) -> Row:
        return [self.corpus[i] for i in self.order[self.edges[row] : self.edges[row + 1]]]


def held_out_count(samples: int, eval_size: float | None) -> int:
    if eval_size is None:
        return min(samples // 20, _MOST_HELD_OUT)
    count = math.ceil(eval_size * samples if eval_size < 1 else eval_size)
    if count >= samples:
        raise ValueError(f"--eval-size {eval_size:g} leaves none of {samples} samples to train on")
    return count


def arrange(corpus: Corpus, part: range, seq_len: int, pack: bool, seed: int) -> Rows:
    """Shuffle the corpus, and put the samples at positions `part` into rows."""

    def fill(folder: Path) -> None:
        order = _permutation(len(corpus), seed, 0)[part.start : part.stop]
        edges = np.arange(len(order) + 1)
        if pack:
            rows = _best_fit(corpus.samples["length"][order], seq_len)
            order = order[np.argsort(rows, kind="stable")]
            edges = np.concatenate([[0], np.bincount(rows).cumsum()])
        np.save(folder / "order.npy", order)
        np.save(folder / "edges.npy", edges)

    return Rows(cached(corpus.folder, [part.start, part.stop, pack, seed], fill))


def _permutation(count: int, *seed: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(seed).permutation(count)


def _best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The row of each sample: the fullest recent one with room. Sorting would undo the shuffle."""
    rows, count = np.empty(len(lengths), np.int64), 0
    open_rows: list[tuple[int, int]] = []  # (room, row), sorted
    for index, length in enumerate(map(int, lengths)):
        at = bisect_left(open_rows, (length, 0))
        if at < len(open_rows):
            room, row = open_rows.pop(at)
        else:
            room, row, count = seq_len, count, count + 1
        rows[index] = row
        insort(open_rows, (room - length, row))
        del open_rows[:-_OPEN_ROWS]
    return rows


def steps(rows: Rows, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Row]]:
    """Steps without end, from number `start`. An epoch's last step takes the rows left over."""
    epoch, skip = divmod(start, math.ceil(len(rows) / batch_size))
    while True:
        order = _permutation(len(rows), seed, 1 + epoch)
        for first in range(skip * batch_size, len(rows), batch_size):
            yield [rows[row] for row in order[first : first + batch_size]]
        epoch, skip = epoch + 1, 0


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(ids) for row in rows for ids, _ in row)


def count_targets(rows: Sequence[Row]) -> int:
    return sum(int(targets[1:].sum()) for row in rows for _, targets in row)


@dataclass
class MicroBatch:
    input_ids: torch.Tensor
    position_ids: torch.Tensor  # They restart with each sample.
    labels: torch.Tensor  # The token where it is a target, and IGNORED elsewhere.

    def padded(self, step: int, most: int) -> MicroBatch:
        """With a length that is a multiple of `step`, or `most`. Padding goes on from a sample."""
        length = self.input_ids.shape[1]
        extra = min(math.ceil(length / step) * step, most) - length
        later = self.position_ids[:, -1:] + torch.arange(1, extra + 1)
        return MicroBatch(
            F.pad(self.input_ids, (0, extra)),
            torch.cat([self.position_ids, later], 1),
            F.pad(self.labels, (0, extra), value=IGNORED),
        )

    def to(self, device: torch.device) -> MicroBatch:
        return MicroBatch(*(t.to(device, non_blocking=True) for t in vars(self).values()))


def collate(rows: Sequence[Row], shape: tuple[int, int] | None = None) -> MicroBatch:
    """Pad `rows` to `shape`, or to the longest of them. No rows give a batch with no targets."""
    shape = shape or (max(len(rows), 1), max([count_tokens([row]) for row in rows], default=2))
    ids, is_target = np.zeros(shape, np.int64), np.zeros(shape, bool)
    positions = np.tile(np.arange(shape[1]), (shape[0], 1))
    packed = any(len(row) > 1 for row in rows)
    for index, row in enumerate(rows):
        start = 0
        for sample_ids, targets in row:
            end = start + len(sample_ids)
            ids[index, start:end], is_target[index, start + 1 : end] = sample_ids, targets[1:]
            if packed:
                positions[index, end:] = np.arange(shape[1] - end)
            start = end
    return MicroBatch(*map(torch.from_numpy, (ids, positions, np.where(is_target, ids, IGNORED))))


def micro_batches(
    rows: Sequence[Row], rank: int, world_size: int, size: int, width: int | None = None
) -> Iterator[MicroBatch]:
    """This rank's micro-batches of `size` rows, all of one shape if `width` is given.

    Every rank gets equally many, some of them empty, because each takes part in every all-gather.
    """
    mine = rows[rank::world_size]
    for first in range(0, math.ceil(len(rows) / world_size), size):
        yield collate(mine[first : first + size], (size, width) if width else None)
