"""A preference as two samples, and pairs of samples as the two rows of a sequence."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from shardq.data.records.preferences import SAME, Pair, TextPair
from shardq.data.remarks import Notes, note
from shardq.data.tokenize.tokens import Encoded, Encoder

_OPEN_SEQUENCES = 128


def encode(pair: Pair, encoder: Encoder, seq_len: int, notes: Notes) -> list[Encoded]:
    """The chosen and the rejected sample, or neither."""
    if isinstance(pair, TextPair):
        prompt = encoder.text(pair.prompt, {})[0]
        texts = [encoder.text(pair.prompt + ending, notes)[0] for ending in pair.endings]
        # A token may join the end of the prompt to the start of an answer.
        start = min(_common_length(prompt, ids) for ids in texts)
        sides = [(ids, np.arange(len(ids)) >= start) for ids in texts]
    else:
        sides = [encoder.chat(encoder.render(chat, notes), seq_len) for chat in pair]
    cut = any(len(ids) > seq_len for ids, _ in sides)
    sides = [(ids[:seq_len], targets[:seq_len]) for ids, targets in sides]
    if not all(targets[1:].any() for _, targets in sides):
        note(notes, "skipped: the answer starts past --seq-len" if cut else "skipped: no answer")
        return []
    if np.array_equal(sides[0][0], sides[1][0]):
        note(notes, SAME + " up to --seq-len" * cut)
        return []
    if cut:
        note(notes, "truncated to --seq-len")
    return sides


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each pair's sequence: the fullest recent one with room in both of its `rows`."""
    sequences, count = np.empty(len(lengths), np.int64), 0
    open_sequences: list[tuple[int, int, int]] = []  # (more room, less room, sequence), sorted
    for index, (short, long) in enumerate(np.sort(lengths).tolist()):
        roomy = range(bisect_left(open_sequences, (long, 0, 0)), len(open_sequences))
        at = next((at for at in roomy if open_sequences[at][1] >= short), None)
        if at is None:
            more, less, sequence, count = seq_len, seq_len, count, count + 1
        else:
            more, less, sequence = open_sequences.pop(at)
        sequences[index] = sequence
        less, more = sorted((more - long, less - short))
        insort(open_sequences, (more, less, sequence))
        del open_sequences[:-_OPEN_SEQUENCES]
    return sequences


def rows(sequences: Sequence[Sequence[Encoded]]) -> tuple[list[list[Encoded]], np.ndarray]:
    """Two rows for each sequence: a pair's longer sample goes to the shorter row.

    Also returns where each sample went, as its number when the rows are read one after another.
    """
    samples = [sample for sequence in sequences for sample in sequence]
    lengths = [len(ids) for ids, _ in samples]
    members: list[list[int]] = []
    first = 0
    for sequence in sequences:
        both: list[list[int]] = [[], []]
        for chosen in range(first, first + len(sequence), 2):
            both.sort(key=lambda row: sum(lengths[number] for number in row))
            short, long = sorted((chosen, chosen + 1), key=lengths.__getitem__)
            both[0].append(long)
            both[1].append(short)
        members += both
        first += len(sequence)
    places = np.argsort([number for row in members for number in row])
    return [[samples[number] for number in row] for row in members], places
