"""Tokenizing a long text piece by piece, as a tokenizer needs about 200 bytes for each token."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

WINDOW = 1 << 16  # Characters.
# Tokens this close to a window's edge may differ from those of the whole text.
_MARGIN = 1 << 10

Tokens = tuple[np.ndarray, np.ndarray]  # Ids, and the start and end in the text of each.


def tokenize(backend: Tokenizer, text: str) -> Iterator[Tokens]:
    """The tokens of `text` in order. Windows overlap, and are joined where both start a token."""
    start = 0
    ids, spans = _window(backend, text, start)
    while (end := start + WINDOW) < len(text):
        starts = spans[:, 0]
        # From the start of a token, so that a run of digits or dashes is grouped the same way.
        near = starts[(starts >= end - 3 * _MARGIN) & (starts < end - 2 * _MARGIN)]
        start = int(near[0]) if len(near) else end - 3 * _MARGIN
        next_ids, next_spans = _window(backend, text, start)
        both = np.intersect1d(starts, next_spans[:, 0])
        both = both[(both >= start + _MARGIN) & (both < end - _MARGIN // 2)]
        joint = both[0] if len(both) else start
        ours, theirs = starts < joint, next_spans[:, 0] >= joint
        yield ids[ours], spans[ours]
        ids, spans = next_ids[theirs], next_spans[theirs]
    yield ids, spans


def _window(backend: Tokenizer, text: str, start: int) -> Tokens:
    encoding = backend.encode(text[start : start + WINDOW])
    spans = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    return np.array(encoding.ids, np.int32), spans + start
