"""Running an objective on this rank's share of some sequences, a micro-batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from shardq.finetune.setup.teacher import Teacher
from shardq.objectives.base import REFERENCE, Objective, Targets
from shardq.objectives.distillation import Distillation
from shardq.objectives.dpo import DPO
from shardq.objectives.grpo import GRPO
from shardq.objectives.reference import Reference, Snapshot
from shardq.objectives.supervised import Supervised

# Lengths are rounded up to this, so that few shapes share CUDA graphs and cuDNN's plans.
_LENGTH_STEP = 256

Poll = Callable[[], None]


def objective_of(options: Options) -> Objective:
    if options.reward:
        by_reply = options.grpo_loss == "gspo"
        clip = options.clip or ((3e-4, 4e-4) if by_reply else (0.2,))
        return GRPO(
            temperature=options.temperature,
            clip=(clip[0], clip[-1]),
            by_reply=by_reply,
            reuses=options.iterations > 1,
            correction=options.sampler_correction,
            kl_beta=options.kl_beta,
        )
    if options.teacher:
        direction = options.teacher_kl or ("reverse" if options.generations else "forward")
        return Distillation(direction == "reverse", options.temperature)
    return Supervised() if options.dpo_beta is None else DPO(options.dpo_beta)


@dataclass
class Part:
    batch: MicroBatch  # On the host.
    rows: Sequence[PackedSequence]
    targets: Targets


class Passes:
    """Without a `reference`, an objective that needs one gets the model as it is now."""

    def __init__(
        self,
        model: Model,
        options: Options,
        reference: Reference | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._model, self._options, self._teacher = model, options, teacher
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
        parts = self._parts(sequences, training)
        for part in parts:
            rollouts: list[Any] = [sample for row in part.rows for sample in row]
            for name in self.objective.columns:
                column = np.concatenate(
                    [np.empty(0, np.float32), *(r.columns[name] for r in rollouts)]
                )
                part.targets.columns[name] = torch.from_numpy(column).to(
                    self._model.device, non_blocking=True
                )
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

    @torch.no_grad()
    def values_by_sample(self, sequences: Sequence[PackedSequence], poll: Poll) -> list[np.ndarray]:
        """What a training pass would give each sample's targets, on every rank."""
        mine = []
        with self._model.computing_as_in_training(True):
            for part in self._parts(sequences, training=True):
                poll()
                values = self._values(part).cpu().numpy()
                for row in part.rows:
                    ends = np.cumsum([count_targets([[sample]]) for sample in row])
                    *own, values = np.split(values, ends)
                    mine.append(own)
        found, size = self.share.gather(mine), self.share.size
        return [own for row in range(len(sequences)) for own in found[row % size][row // size]]

    def _parts(self, sequences: Sequence[PackedSequence], training: bool) -> list[Part]:
        mine = shares(sequences, self.share.rank, self.share.size, self._options.micro_batch_size)
        return [self._part(own, training) for own in mine]

    def _values(self, part: Part) -> Tensor:
        batch = part.batch.to(self._model.device)
        teacher = self._teacher.logits(batch) if self._teacher else None
        return self._model.per_token(batch, partial(self.objective.per_token, teacher=teacher))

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
