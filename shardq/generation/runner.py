"""Running the scheduler's steps: prefills as they come, and decoding from CUDA graphs."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardq.format import ceil_div
from shardq.generation.cache import Cache, Step
from shardq.generation.sampler import Sampling, choose
from shardq.generation.scheduler import Sample, Scheduler

# From a step's tokens to the logits of each sequence's last one.
Forward = Callable[[Tensor, Step], Tensor]
# A decoding step takes a token, position, slot and draw for each sample, and these for a filler.
_FILLER = (0, 0, 0, 1.0)
# A capture costs about as much as a few steps, so it waits until its size has come up this often.
_EAGER_STEPS = 2
# Fillers cost a step little, so a shrinking batch stays in a larger graph for so many steps.
_BORROWED_STEPS = 32


def rounded_rows(count: int) -> int:
    """Each size has its own graph: 1, 2, 4, 8, 16, 24, 32, 48, 64, then every 32."""
    step = 1 << (count - 1).bit_length() if count <= 8 else 8 if count <= 32 else 16
    step = 32 if count > 64 else step
    return ceil_div(count, step) * step


class Runner:
    """Extends the samples' replies. With a `recorder` of CUDA graphs, decoding is replayed."""

    def __init__(
        self,
        forward: Forward,
        cache: Cache,
        samples: Sequence[Sample],
        settings: Sampling,
        recorder: Any = None,
    ) -> None:
        self._forward, self._cache, self._settings = forward, cache, settings
        self._scheduler, self._device = Scheduler(samples, cache), cache.table.device
        self._recorder, self._stops = recorder, frozenset(settings.stop_tokens or ())
        self._uses: Counter[int] = Counter()
        self._graphs: dict[int, tuple[Callable[[], None], Tensor, Tensor]] = {}
        self._pieces: list[tuple[Sample, int]] = []

    def has_work(self) -> bool:
        """Schedule the next step."""
        self._pieces, self._prefills = self._scheduler.next_step()
        return bool(self._pieces)

    def step(self) -> None:
        samples, results = (self._prefill if self._prefills else self._decode)(self._pieces)
        for sample, token, log_prob in zip(samples, *results.tolist(), strict=False):
            sample.extend(int(token), log_prob, self._stops)

    def _upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self._device, non_blocking=True)

    def _prefill(self, pieces: list[tuple[Sample, int]]) -> tuple[list[Sample], Tensor]:
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        for index, (sample, count) in enumerate(pieces):
            tokens += (*sample.prompt, *sample.reply.tokens)[sample.cached : sample.cached + count]
            positions += range(sample.cached, sample.cached + count)
            owners += [index] * count
        counts, slots = [count for _, count in pieces], [sample.slot for sample, _ in pieces]
        batch = map(self._upload, (positions, owners, slots, [0, *accumulate(counts)]))
        longest = 1 << (max(counts) - 1).bit_length()  # Kernels are checked once for each value.
        step = Step(self._cache, *batch, longest)  # type: ignore[call-arg,arg-type]
        logits, ready = self._forward(self._upload(tokens), step), self._scheduler.advance(pieces)
        rows = self._upload([row for row, _ in ready])
        draws = self._upload([sample.draw() for _, sample in ready], torch.float64)
        return [sample for _, sample in ready], self._choose(logits[rows], draws)

    def _decode(self, pieces: list[tuple[Sample, int]]) -> tuple[list[Sample], Tensor]:
        samples = [sample for sample, _ in pieces]
        rows = [(s.reply.tokens[-1], s.cached, s.slot, s.draw()) for s in samples]
        self._scheduler.advance(pieces)
        if self._recorder is not None:
            rows += [_FILLER] * (self._size_for(len(rows)) - len(rows))
        given = torch.tensor(rows, dtype=torch.float64, device="cpu")
        if len(rows) not in self._graphs:
            return samples, self._run(given.to(self._device, non_blocking=True))
        replay, inputs, results = self._graphs[len(rows)]
        inputs.copy_(given, non_blocking=True)
        replay()
        return samples, results

    def _size_for(self, count: int) -> int:
        """The rows to run for `count` samples. Captures a graph when one is due."""
        size = rounded_rows(count)
        self._uses[size] += 1
        larger = [each for each in self._graphs if each >= size]
        if larger and (size in larger or self._uses[size] <= _BORROWED_STEPS):
            return min(larger)
        # A step outside a graph comes first, in which kernels are compiled and checked.
        if self._uses[size] > (_BORROWED_STEPS + 1 if larger else _EAGER_STEPS):
            self._capture(size)
        return size

    def _run(self, rows: Tensor) -> Tensor:
        tokens, positions, slots = (column.long() for column in rows.T[:3])
        starts = torch.arange(len(rows) + 1, device=self._device)
        step = Step(self._cache, positions, starts[:-1], slots, starts, 1)
        return self._choose(self._forward(tokens, step), rows[:, 3])

    def _choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """In one tensor, so that the host waits once."""
        return torch.stack([x.double() for x in choose(logits, draws, self._settings)])

    def _capture(self, size: int) -> None:
        """On fillers, since a step changes its samples' states."""
        inputs = self._upload([_FILLER] * size, torch.float64)
        try:
            if not self._graphs:
                self._recorder.rehearse(partial(self._run, inputs))
            replay, results = self._recorder.record(partial(self._run, inputs))
        except RuntimeError as error:
            self._recorder, self._graphs = None, {}
            warnings.warn(
                f"shardq generates without CUDA graphs, which is several times slower: "
                f"{str(error).strip()[:300]}",
                stacklevel=1,
            )
        else:
            self._graphs[size] = replay, inputs, results


def idle_step(forward: Forward, cache: Cache) -> None:
    """A forward of one filler, for a rank that has no work but must join the collectives."""
    zero, starts = cache.table.new_zeros(1), torch.arange(2, device=cache.table.device)
    forward(zero, Step(cache, zero, zero, zero, starts, 1))
