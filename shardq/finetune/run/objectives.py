"""What a step minimises: the cross-entropy of the targets, or DPO's loss on pairs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardq import _world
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
from shardq.finetune.setup.model import Model
from shardq.parallel import shards

# Lengths are rounded up to this, so that few shapes share CUDA graphs and cuDNN's plans.
_LENGTH_STEP = 256

Poll = Callable[[], None]


@dataclass
class Part:
    """A micro-batch, on the host."""

    batch: MicroBatch
    rows: Sequence[PackedSequence]
    places: np.ndarray | None = None  # Of pairs: each sample's number along the rows.
    reference: Tensor | None = None  # Of pairs: the reference's log-probability of each answer.


class Targets:
    """The mean cross-entropy of a step's target tokens."""

    names: tuple[str, ...] = ("loss",)

    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options

    def count(self, sequences: Sequence[PackedSequence]) -> float:
        """What the sums are divided by."""
        return count_targets(sequences)

    def parts(
        self, sequences: Sequence[PackedSequence], poll: Poll, training: bool, key: Hashable = None
    ) -> list[Part]:
        """This rank's micro-batches. A `key` promises the same sequences whenever it is given."""
        size = self._options.micro_batch_size
        return [Part(self._collate(own, size, training), own) for own in self._shares(sequences)]

    def sums(self, part: Part) -> tuple[Tensor, Tensor]:
        """The part's summed loss, and its sum for each of `names`."""
        loss = self._model.loss(part.batch.to(self._model.device))
        return loss, loss.detach()[None]

    @torch.no_grad()
    def evaluate(
        self, held_out: Sequences | Sequence[PackedSequence], poll: Poll = lambda: None
    ) -> dict[str, float]:
        """The mean over all ranks for each of `names`."""
        size = self._options.micro_batch_size * _world.size()
        total = torch.zeros(len(self.names), dtype=torch.float64, device=self._model.device)
        count = 0.0
        for first in range(0, len(held_out), size):
            sequences = [held_out[i] for i in range(len(held_out))[first : first + size]]
            count += self.count(sequences)
            key = (held_out.folder, first) if isinstance(held_out, Sequences) else None
            for part in self.parts(sequences, poll, training=False, key=key):
                poll()
                total += self.sums(part)[1]
        dist.all_reduce(total)
        return dict(zip(self.names, (total / count).tolist(), strict=True))

    def _shares(self, sequences: Sequence[PackedSequence]) -> Iterator[Sequence[PackedSequence]]:
        return shares(sequences, _world.rank(), _world.size(), self._options.micro_batch_size)

    def _collate(self, rows: Sequence[PackedSequence], most: int, training: bool) -> MicroBatch:
        seq_len = self._options.seq_len
        batch = collate(rows, (most, seq_len) if training and self._model.parts.compiled else None)
        pads = training and self._model.device.type == "cuda"
        return batch.padded(_LENGTH_STEP, seq_len) if pads else batch


class Preferences(Targets):
    """DPO's mean loss over a step's pairs, against the model as it is when this is made.

    The reference differs from the model only in the values that train. The host keeps a copy of
    this rank's share of those, which takes their place for one pass in each step.
    """

    names = ("loss", "margin", "accuracy", "chosen_reward", "rejected_reward")

    def __init__(self, model: Model, options: Options, beta: float) -> None:
        super().__init__(model, options)
        self._beta = beta
        self._starting_values = [
            torch.empty_like(shard, device="cpu", pin_memory=shard.is_cuda).copy_(shard)
            for shard in self._trained_shards()
        ]
        self._known: dict[Hashable, list[Tensor]] = {}

    def count(self, sequences: Sequence[PackedSequence]) -> float:
        return sum(map(len, sequences)) / 2

    def parts(
        self, sequences: Sequence[PackedSequence], poll: Poll, training: bool, key: Hashable = None
    ) -> list[Part]:
        most, parts = 2 * self._options.micro_batch_size, []
        for rows, places in map(pairs.rows, self._shares(sequences)):
            parts.append(Part(self._collate(rows, most, training), rows, places))
        references = self._known.get(key) or self._references(parts, poll, training)
        if key is not None:
            self._known[key] = references
        for part, reference in zip(parts, references, strict=True):
            part.reference = reference
        return parts

    def sums(self, part: Part) -> tuple[Tensor, Tensor]:
        sums = []

        def loss_of(answers: Tensor) -> Tensor:
            assert part.reference is not None
            chosen, rejected = (self._beta * (answers - part.reference)).view(-1, 2).T
            margins = chosen - rejected
            losses = -F.logsigmoid(margins)
            sums.append(torch.stack([losses, margins, margins > 0, chosen, rejected]).detach())
            return losses.sum()

        return self._run(part, loss_of), sums[0].sum(1)

    def _run(self, part: Part, use: Callable[[Tensor], Tensor]) -> Tensor:
        """`use` of each answer's log-probability, chosen and rejected in turn."""
        device = self._model.device
        counts = [count_targets([[sample]]) for row in part.rows for sample in row]
        owners = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
        owned = owners == torch.as_tensor(part.places, device=device)[:, None]
        # index_add would sum in another order each time on a GPU.
        return self._model.loss(
            part.batch.to(device), lambda tokens: use(torch.where(owned, tokens, 0).sum(1))
        )

    @torch.no_grad()
    def _references(self, parts: list[Part], poll: Poll, training: bool) -> list[Tensor]:
        found: list[Tensor] = []

        def keep(answers: Tensor) -> Tensor:
            found.append(answers)
            return answers.sum()

        with self._as_reference(), self._model.computing_as_in_training(training):
            for part in parts:
                poll()
                self._run(part, keep)
        return found

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        # The copy takes the room of the gradients, which do not exist between steps.
        current = [shard.clone() for shard in self._trained_shards()]
        self._set(self._starting_values)
        try:
            yield
        finally:
            self._set(current)

    def _set(self, values: list[Tensor]) -> None:
        for shard, value in zip(self._trained_shards(), values, strict=True):
            shard.copy_(value, non_blocking=True)

    def _trained_shards(self) -> list[Tensor]:
        shards.reshard(self._model.module)  # Gathered copies would keep the values from before.
        return [shards.local(p) for p in self._model.module.parameters() if p.requires_grad]


def objective_of(model: Model, options: Options) -> Targets:
    if options.dpo_beta is None:
        return Targets(model, options)
    return Preferences(model, options, options.dpo_beta)
