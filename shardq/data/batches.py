"""From samples to tensors.

A *sequence* holds whole samples, at most `seq_len` tokens in all. A *step* is `batch_size`
sequences. Both are fixed by the data and the seed alone. Only then is a step shared out to the
ranks, and a rank's share cut into *micro-batches*, so neither of those changes what is learned.

With preferences, a sequence holds whole pairs and runs as two rows of at most `seq_len` tokens.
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

from shardq.data import pairs
from shardq.data.cache import cached
from shardq.data.corpus import Corpus
from shardq.data.tokenize.tokens import Encoded

IGNORED = -100
_OPEN_SEQUENCES = 128
_MOST_HELD_OUT = 500

PackedSequence = list[Encoded]


class Sequences:
    """Sequences of a corpus, mapped from the folder that `arrange` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.corpus = Corpus(folder.parent)
        self.order = np.load(folder / "order.npy", mmap_mode="r")
        self.edges = np.load(folder / "edges.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self.edges) - 1

    def count(self) -> int:
        """What their loss is a mean over: the pairs, or else the target tokens."""
        targets = self.corpus.samples["targets"][self.order]
        return len(targets) // 2 if self.corpus.paired else int(targets.sum())

    def __getitem__(self, sequence: int) -> PackedSequence:
        return [self.corpus[i] for i in self.order[self.edges[sequence] : self.edges[sequence + 1]]]


def held_out_count(samples: int, eval_size: float | None) -> int:
    if eval_size is None:
        return min(samples // 20, _MOST_HELD_OUT)
    count = math.ceil(eval_size * samples if eval_size < 1 else eval_size)
    if count >= samples:
        raise ValueError(f"--eval-size {eval_size:g} leaves none of {samples} samples to train on")
    return count


def arrange(
    corpus: Corpus, part: range, seq_len: int, pack: bool, seed: int, weights: Sequence[float] = ()
) -> Sequences:
    """Shuffle the corpus, and put the samples or pairs at positions `part` into sequences.

    `weights` say how often to take those that came from each of the corpus's names.
    """
    group = 2 if corpus.paired else 1

    def fill(folder: Path) -> None:
        order = _permutation(len(corpus) // group, seed, 0)[part.start : part.stop]
        if any(weight != 1 for weight in weights):
            order = _weighted(order, corpus.origins(group * order), weights, seed)
        edges = np.arange(len(order) + 1)
        if pack:
            lengths = corpus.samples["length"].reshape(-1, group)[order]
            fit = pairs.best_fit if corpus.paired else _best_fit
            sequences = fit(lengths if corpus.paired else lengths[:, 0], seq_len)
            order = order[np.argsort(sequences, kind="stable")]
            edges = np.concatenate([[0], np.bincount(sequences).cumsum()])
        np.save(folder / "order.npy", (group * order[:, None] + np.arange(group)).ravel())
        np.save(folder / "edges.npy", group * edges)

    return Sequences(cached(corpus.folder, [part.start, part.stop, pack, seed, weights], fill))


def _weighted(
    order: np.ndarray, origins: np.ndarray, weights: Sequence[float], seed: int
) -> np.ndarray:
    shares = ((order[origins == index], weight) for index, weight in enumerate(weights))
    # Each share is shuffled, so a fraction of one is a random draw.
    taken = [np.resize(own, math.ceil(round(len(own) * weight, 6))) for own, weight in shares]
    joined = np.concatenate(taken)
    return joined[_permutation(len(joined), seed, 0, 1)]


def _permutation(count: int, *seed: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(seed).permutation(count)


def _best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each sample's sequence: the fullest recent one with room. Sorting would undo the shuffle."""
    sequences, count = np.empty(len(lengths), np.int64), 0
    open_sequences: list[tuple[int, int]] = []  # (room, sequence), sorted
    for index, length in enumerate(map(int, lengths)):
        at = bisect_left(open_sequences, (length, 0))
        if at < len(open_sequences):
            room, sequence = open_sequences.pop(at)
        else:
            room, sequence, count = seq_len, count, count + 1
        sequences[index] = sequence
        insort(open_sequences, (room - length, sequence))
        del open_sequences[:-_OPEN_SEQUENCES]
    return sequences


def steps(
    sequences: Sequences, batch_size: int, seed: int, start: int = 0
) -> Iterator[list[PackedSequence]]:
    """Steps without end, from number `start`. An epoch's last step takes what is left over."""
    for numbers in step_numbers(len(sequences), batch_size, seed, start):
        yield [sequences[number] for number in numbers]


def step_numbers(count: int, batch_size: int, seed: int, start: int) -> Iterator[np.ndarray]:
    """Which of `count` sequences each of `steps` holds."""
    epoch, skip = divmod(start, math.ceil(count / batch_size))
    while True:
        order = _permutation(count, seed, 1 + epoch)
        for first in range(skip * batch_size, count, batch_size):
            yield order[first : first + batch_size]
        epoch, skip = epoch + 1, 0


def count_tokens(sequences: Sequence[PackedSequence]) -> int:
    return sum(len(ids) for sequence in sequences for ids, _ in sequence)


def count_targets(sequences: Sequence[PackedSequence]) -> int:
    return sum(int(targets[1:].sum()) for sequence in sequences for _, targets in sequence)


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


def collate(
    sequences: Sequence[PackedSequence], shape: tuple[int, int] | None = None
) -> MicroBatch:
    """Pad `sequences` to `shape`, or to the longest. With none, the batch has no targets."""
    shape = shape or (
        max(len(sequences), 1),
        max([count_tokens([sequence]) for sequence in sequences], default=2),
    )
    ids, is_target = np.zeros(shape, np.int64), np.zeros(shape, bool)
    positions = np.tile(np.arange(shape[1]), (shape[0], 1))
    packed = any(len(sequence) > 1 for sequence in sequences)
    for index, sequence in enumerate(sequences):
        start = 0
        for sample_ids, targets in sequence:
            end = start + len(sample_ids)
            ids[index, start:end], is_target[index, start + 1 : end] = sample_ids, targets[1:]
            if packed:
                positions[index, end:] = np.arange(shape[1] - end)
            start = end
    return MicroBatch(*map(torch.from_numpy, (ids, positions, np.where(is_target, ids, IGNORED))))


def shares(
    sequences: Sequence[PackedSequence], rank: int, world_size: int, size: int
) -> Iterator[Sequence[PackedSequence]]:
    """This rank's sequences, `size` for each micro-batch.

    Every rank gets equally many, some of them empty, because each takes part in every all-gather.
    """
    mine = sequences[rank::world_size]
    for first in range(0, max(math.ceil(len(sequences) / world_size), 1), size):
        yield mine[first : first + size]
