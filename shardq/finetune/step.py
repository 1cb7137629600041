"""One optimizer step and one evaluation, each weighted by tokens over all ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from shardq import _world
from shardq._compat.torch_internals import local_part
from shardq.data.batches import PackedSequence, Sequences, count_targets, micro_batches
from shardq.finetune.model import Model
from shardq.finetune.options import Options

_FP16_LOSS_SCALE = 4096.0
_LARGEST_LOSS_SCALE = 65536.0
# The scale doubles after this many steps with no overflow. Trying costs one repeated step at most.
_CALM_STEPS = 100
_FINAL_RATE = 0.1
# Lengths are rounded up to this, so that few shapes share CUDA graphs and cuDNN's plans.
_LENGTH_STEP = 256


def learning_rate(options: Options, step: int, total: int) -> float:
    """For `step` from 1 to `total`: a linear rise, then a cosine down to a tenth."""
    warmup = math.ceil(options.warmup * total if options.warmup < 1 else options.warmup)
    if step <= warmup:
        return options.lr * step / warmup
    height = (1 + math.cos(math.pi * (step - 1 - warmup) / (total - warmup))) / 2
    return options.lr * (_FINAL_RATE + (1 - _FINAL_RATE) * height)


class Stepper:
    def __init__(self, model: Model, options: Options) -> None:
        self.model, self._options = model, options
        # Runs on every rank before each micro-batch, and may raise to drop the step.
        self.poll: Callable[[], None] = lambda: None
        self._parameters = [p for p in model.module.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._parameters, options.lr, weight_decay=options.weight_decay, fused=True
        )
        self._reduces = True
        self.scaled = options.dtype == "fp16"
        self.loss_scale = _FP16_LOSS_SCALE if self.scaled else 1.0
        self._calm_steps = 0

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the weights and the optimizer. Alike on all ranks."""
        scale = self.loss_scale if self.scaled else None
        return {"loss_scale": scale, "calm_steps": self._calm_steps}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.scaled and state["loss_scale"] is not None:
            self.loss_scale = state["loss_scale"]
            self._calm_steps = state.get("calm_steps", 0)  # Earlier releases did not count them.

    def train(
        self, sequences: Sequence[PackedSequence], rate: float, step: int
    ) -> dict[str, float]:
        """Learn from `sequences`, alike on all ranks, and return what there is to log."""
        loss, norm = self._gradients(sequences)
        # An fp16 overflow repeats the step at a lower scale, so that no sequences are skipped.
        while self.loss_scale > 1 and not norm.isfinite():
            self.loss_scale, self._calm_steps = self.loss_scale / 2, 0
            loss, norm = self._gradients(sequences)
        if self._options.max_grad_norm:
            clip_grads_with_norm_(self._parameters, self._options.max_grad_norm, norm)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        logged = {"loss": loss.item(), "grad_norm": norm.item()}
        if self.scaled:
            logged["loss_scale"] = self.loss_scale
            self._calm_steps = (self._calm_steps + 1) % _CALM_STEPS
            if not self._calm_steps:
                self.loss_scale = min(2 * self.loss_scale, _LARGEST_LOSS_SCALE)
        return logged

    @torch.no_grad()
    def evaluate(self, held_out: Sequences | Sequence[PackedSequence]) -> dict[str, float]:
        total, targets = torch.zeros((), dtype=torch.float64, device=self.model.device), 0
        size = self._options.micro_batch_size
        for first in range(0, len(held_out), size * _world.size()):
            sequences = [
                held_out[i] for i in range(len(held_out))[first : first + size * _world.size()]
            ]
            targets += count_targets(sequences)
            for batch in micro_batches(sequences, _world.rank(), _world.size(), size):
                self.poll()
                total += self.model.loss(batch.to(self.model.device))
        dist.all_reduce(total)
        return {"loss": total.item() / targets}

    def _reduce_gradients(self, reduce: bool) -> None:
        if reduce != self._reduces:  # The switch visits every module.
            self.model.module.set_requires_gradient_sync(reduce)
            self._reduces = reduce

    def _gradients(self, sequences: Sequence[PackedSequence]) -> tuple[torch.Tensor, torch.Tensor]:
        options, device, ranks = self._options, self.model.device, _world.size()
        self.optimizer.zero_grad()
        targets, total = count_targets(sequences), torch.zeros((), device=device)
        width = options.seq_len if self.model.parts.compiled else None
        batches = list(
            micro_batches(sequences, _world.rank(), ranks, options.micro_batch_size, width)
        )
        for batch in batches:
            self.poll()
            # Once a step, unless the whole gradients would have to wait on a GPU kept bare.
            self._reduce_gradients(batch is batches[-1] or options.cpu_offload)
            if device.type == "cuda":
                batch = batch.padded(_LENGTH_STEP, options.seq_len)
            loss = self.model.loss(batch.to(device))
            # Gradients are averaged over the ranks; the factor turns that into a sum.
            (loss * (self.loss_scale * ranks / targets)).backward()
            total += loss.detach()

        gradients: list[Any] = [p.grad for p in self._parameters if p.grad is not None]
        shards = list(map(local_part, gradients))
        if self.loss_scale > 1:
            for shard in shards:
                shard /= self.loss_scale
        # One collective for both sums. What several ranks hold is counted once.
        holders = ranks / options.shard_size if isinstance(gradients[0], DTensor) else ranks
        squares = get_total_norm(shards).to(device).square() / holders
        sums = torch.stack([total / targets, squares])
        dist.all_reduce(sums)
        return sums[0], sums[1].sqrt()
