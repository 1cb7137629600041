"""Sampled replies as samples, in sequences that give every rank about as many tokens."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class _Encoded(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray


class Rollout(_Encoded):
    """A prompt and a reply, with an objective's `columns`: a value for each token of the reply."""

    columns: dict[str, np.ndarray]

    @classmethod
    def of(cls, prompt: Sequence[int], reply: Sequence[int], **columns: Any) -> Rollout:
        ids = np.array([*prompt, *reply], np.int32)
        rollout = cls(ids, np.arange(len(ids)) >= len(prompt))
        rollout.columns = {n: np.full(len(reply), v, np.float32) for n, v in columns.items()}
        return rollout

    def stored(self) -> dict[str, list[Any]]:
        """The arguments of `of`, for a checkpoint."""
        parts = {"prompt": self.ids[~self.targets], "reply": self.ids[self.targets], **self.columns}
        return {name: values.tolist() for name, values in parts.items()}


def balance(rollouts: Sequence[Rollout], seq_len: int, ranks: int, pack: bool) -> list[list[Any]]:
    """Sequences of at most `seq_len` tokens and of nearly one length, as many for each rank."""
    ordered = sorted(rollouts, key=lambda rollout: -len(rollout.ids))
    tokens = sum(len(rollout.ids) for rollout in ordered)
    count = ranks * math.ceil(tokens / (seq_len * ranks))
    while pack and count < len(ordered):
        sequences: list[list[Any]] = [[] for _ in range(count)]
        lengths = [(0, index) for index in range(count)]
        for rollout in ordered:
            length, index = lengths[0]
            heapq.heapreplace(lengths, (length + len(rollout.ids), index))
            sequences[index].append(rollout)
        if max(lengths)[0] <= seq_len:
            return [sequences[index] for _, index in sorted(lengths, reverse=True)]
        count += ranks
    return [[rollout] for rollout in ordered]
