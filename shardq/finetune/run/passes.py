"""Running an objective on this rank's share of some sequences, a micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardq.data import pairs
from shardq.data.batches import (
    MicroBatch,
    PackedSequence,
    Sequences,
    collate,
    count_targets,
    shares,
)
from shardq.finetune.settings.options import Options
from shardq.finetune.settings.share import DataShare
from shardq.finetune.setup.model import Model
from shardq.objectives.base import REFERENCE, Objective, Targets
from shardq.objectives.dpo import DPO
from shardq.objectives.reference import Reference, Snapshot
from shardq.objectives.supervised import Supervised

# Lengths are rounded up to this, so that few shapes share CUDA graphs and cuDNN's plans.
_LENGTH_STEP = 256

Poll = Callable[[], None]


def objective_of(options: Options) -> Objective:
    return Supervised() if options.dpo_beta is None else DPO(options.dpo_beta)


@dataclass
class Part:
    batch: MicroBatch  # On the host.
    rows: Sequence[PackedSequence]
    targets: Targets


class Passes:
    """Without a `reference`, an objective that needs one gets the model as it is now."""

    def __init__(self, model: Model, options: Options, reference: Reference | None = None) -> None:
        self._model, self._options = model, options
        self.objective, self.share = objective_of(options), DataShare.of(options)
        self._reference = None
        if self.objective.needs_reference:
            self._reference = reference or Snapshot(model.module)
        self._known: dict[Hashable, list[Tensor]] = {}

    def count(self, sequences: Sequence[PackedSequence]) -> float:
        """What the sums are divided by."""
        return self.objective.count(sum(map(len, sequences)), count_targets(sequences))

    def parts(
        self, sequences: Sequence[PackedSequence], poll: Poll, training: bool, key: Hashable = None
    ) -> list[Part]:
        """This rank's micro-batches. A `key` promises the same sequences whenever it is given."""
        mine = shares(sequences, self.share.rank, self.share.size, self._options.micro_batch_size)
        parts = [self._part(own, training) for own in mine]
        if self._reference:
            found = self._known.get(key) or self._of_reference(parts, poll, training)
            if key is not None:
                self._known[key] = found
            for part, values in zip(parts, found, strict=True):
                part.targets.columns[REFERENCE] = values
        return parts

    def sums(self, part: Part) -> tuple[Tensor, Tensor]:
        """The part's summed loss, and its sum for each of the objective's names."""
        sums = self.objective.sums(self._values(part), part.targets)
        return sums["loss"], torch.stack([sums[name].detach() for name in self.objective.names])

    @torch.no_grad()
    def evaluate(
        self, held_out: Sequences | Sequence[PackedSequence], poll: Poll = lambda: None
    ) -> dict[str, float]:
        """The mean over all ranks for each of the objective's names."""
        size, names = self._options.micro_batch_size * self.share.size, self.objective.names
        total = torch.zeros(len(names), dtype=torch.float64, device=self._model.device)
        count = 0.0
        for first in range(0, len(held_out), size):
            sequences = [held_out[i] for i in range(len(held_out))[first : first + size]]
            count += self.count(sequences)
            key = (held_out.folder, first) if isinstance(held_out, Sequences) else None
            for part in self.parts(sequences, poll, training=False, key=key):
                poll()
                total += self.sums(part)[1]
        dist.all_reduce(total)
        return dict(zip(names, (total / (count * self.share.copies)).tolist(), strict=True))

    def _values(self, part: Part) -> Tensor:
        return self._model.per_token(part.batch.to(self._model.device), self.objective.per_token)

    @torch.no_grad()
    def _of_reference(self, parts: list[Part], poll: Poll, training: bool) -> list[Tensor]:
        assert self._reference
        found = []
        with self._reference(), self._model.computing_as_in_training(training):
            for part in parts:
                poll()
                found.append(self._values(part))
        return found

    def _part(self, rows: Sequence[PackedSequence], training: bool) -> Part:
        model, most, length = self._model, self._options.micro_batch_size, self._options.seq_len
        numbers = np.arange(sum(map(len, rows)))
        if self._options.dpo_beta is not None:
            rows, places = pairs.rows(rows)
            most, numbers = 2 * most, np.argsort(places)
        batch = collate(rows, (most, length) if training and model.parts.compiled else None)
        if training and model.device.type == "cuda":
            batch = batch.padded(_LENGTH_STEP, length)
        counts = np.array([count_targets([[sample]]) for row in rows for sample in row], np.int64)
        owners = torch.from_numpy(numbers.repeat(counts)).to(model.device, non_blocking=True)
        return Part(batch, rows, Targets(owners, len(numbers)))
