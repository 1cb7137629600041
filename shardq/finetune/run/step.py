"""One optimizer step and one evaluation, each a mean over all ranks' targets or pairs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_

from shardq import _world
from shardq._compat.torch_internals import local_part
from shardq.data.batches import PackedSequence, Sequences, count_tokens
from shardq.finetune.run.passes import Part, Passes, Poll
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.teacher import Teacher
from shardq.objectives.reference import Reference
from shardq.parallel.norms import squares_here

_FP16_LOSS_SCALE = 4096.0
_LARGEST_LOSS_SCALE = 65536.0
# The scale doubles after this many steps with no overflow. Trying costs one repeated step at most.
_CALM_STEPS = 100
_FINAL_RATE = 0.1


def learning_rate(options: Options, step: int, total: int) -> float:
    """For `step` from 1 to `total`: a linear rise, then as --schedule says."""
    warmup = math.ceil(options.warmup * total if options.warmup < 1 else options.warmup)
    if step <= warmup:
        return options.lr * step / warmup
    if options.schedule == "constant":
        return options.lr
    if options.schedule == "linear":  # It would reach zero in the step after the last.
        return options.lr * (total + 1 - step) / (total - warmup)
    height = (1 + math.cos(math.pi * (step - 1 - warmup) / (total - warmup))) / 2
    return options.lr * (_FINAL_RATE + (1 - _FINAL_RATE) * height)


def _optimizer(model: Model, trained: list[nn.Parameter], options: Options) -> Any:
    if options.optimizer == "adamw":
        return torch.optim.AdamW(trained, options.lr, weight_decay=options.weight_decay, fused=True)
    from shardq.training.adamw8 import AdamW8bit  # It needs bitsandbytes.

    # Vectors are small, and the rare rows of a table would be rounded away beside common ones.
    tables = [
        module.weight for module in model.module.modules() if isinstance(module, nn.Embedding)
    ]
    exact: list[Any] = [*tables, *(p for p in trained if p.dim() < 2)]
    return AdamW8bit(trained, options.lr, options.weight_decay, exact)


class Stepper:
    """Make it before loading a checkpoint: preferences are learned against the model as it is."""

    def __init__(
        self,
        model: Model,
        options: Options,
        teacher: Teacher | None = None,
        reference: Reference | None = None,
    ) -> None:
        self.model, self._options = model, options
        # Runs on every rank before each micro-batch, and may raise to drop the step.
        self.poll: Poll = lambda: None
        # Whether `poll` is going to raise. It is no collective, so a rank may ask at any time.
        self.stop_is_near: Callable[[], bool] = lambda: False
        # Those that further steps will learn from, which the weights no longer lead to.
        self.rollouts: list[dict[str, Any]] = []
        self.passes = Passes(model, options, reference, teacher)
        self._teacher = teacher and teacher.fingerprint
        self._parameters = [p for p in model.module.parameters() if p.requires_grad]
        self.optimizer = _optimizer(model, self._parameters, options)
        self._reduces = True
        self.scaled = options.dtype == "fp16"
        self.loss_scale = _FP16_LOSS_SCALE if self.scaled else 1.0
        self._calm_steps = 0

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the weights and the optimizer. Alike on all ranks."""
        scale = self.loss_scale if self.scaled else None
        state = {"loss_scale": scale, "calm_steps": self._calm_steps, "packs": self.model.packs}
        return {**state, "teacher": self._teacher, "rollouts": self.rollouts}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state.get("packs", self.model.packs) != self.model.packs:
            raise ValueError(
                f"the run was trained {'with' if state['packs'] else 'without'} packing, and the "
                "model now allows the opposite, so the steps would hold other samples; resume it "
                "with the --attention and the version of transformers that it began with"
            )
        if state.get("teacher") != self._teacher:
            had = "another teacher, or other --teacher-bits" if state.get("teacher") else "none"
            raise ValueError(
                f"--teacher is {self._options.teacher}, but the run had {had}; resume it as it "
                "began, or choose another --out"
            )
        self.rollouts = state.get("rollouts", [])
        if self.scaled and state["loss_scale"] is not None:
            self.loss_scale = state["loss_scale"]
            self._calm_steps = state.get("calm_steps", 0)  # Earlier releases did not count them.

    def train(
        self, sequences: Sequence[PackedSequence], rate: float, step: int
    ) -> dict[str, float]:
        """Learn from `sequences`, alike on all ranks, and return what there is to log."""
        self.optimizer.zero_grad()
        parts = self.passes.parts(sequences, self.poll, training=True)
        means, norm = self._gradients(parts, sequences, step)
        # An fp16 overflow repeats the step at a lower scale, so that no sequences are skipped.
        while self.loss_scale > 1 and not norm.isfinite():
            self.loss_scale, self._calm_steps = self.loss_scale / 2, 0
            means, norm = self._gradients(parts, sequences, step)
        if self._options.max_grad_norm:
            clip_grads_with_norm_(self._parameters, self._options.max_grad_norm, norm)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        logged = {name: mean.item() for name, mean in means.items()}
        logged |= {"grad_norm": norm.item(), **self.model.routers.load()}
        if self.scaled:
            logged["loss_scale"] = self.loss_scale
            self._calm_steps = (self._calm_steps + 1) % _CALM_STEPS
            if not self._calm_steps:
                self.loss_scale = min(2 * self.loss_scale, _LARGEST_LOSS_SCALE)
        return logged

    def evaluate(self, held_out: Sequences | Sequence[PackedSequence]) -> dict[str, float]:
        return self.passes.evaluate(held_out, self.poll)

    def _reduce_gradients(self, reduce: bool) -> None:
        if reduce != self._reduces:  # The switch visits every module.
            self.model.module.set_requires_gradient_sync(reduce)
            self._reduces = reduce

    def _gradients(
        self, parts: list[Part], sequences: Sequence[PackedSequence], step: int
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The objective's means over all ranks, and the norm of the gradients that it leaves."""
        options, device, routers = self._options, self.model.device, self.model.routers
        share, names = self.passes.share, self.passes.objective.names
        self.optimizer.zero_grad()
        routers.start_step()
        # A step of rollouts may have nothing to learn from, and then its gradients are zero.
        count, tokens = self.passes.count(sequences) or 1, count_tokens(sequences) or 1
        total = torch.zeros(len(names), device=device)
        balance = torch.zeros(1, device=device)
        with self.model.dropping(options.seed, step, _world.rank()):
            for part in parts:
                self.poll()
                # Once a step, unless the whole gradients would have to wait on a GPU kept bare.
                self._reduce_gradients(part is parts[-1] or options.cpu_offload)
                rows = [count_tokens([row]) for row in part.rows], part.batch.input_ids.shape
                with routers.watching(*rows):
                    loss, sums = self.passes.sums(part)
                if routers.weight:
                    own = routers.loss(*rows) / tokens
                    loss, balance = loss + routers.weight * count * own, balance + own.detach()
                # Gradients are averaged over the shares; the factor turns that into a sum.
                (loss * (self.loss_scale * share.size / count)).backward()
                total += sums

        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if self.loss_scale > 1:
            for shard in map(local_part, gradients):
                shard /= self.loss_scale
        # One collective for all the sums.
        own = torch.cat([total / count, balance]) / share.copies
        sums = torch.cat([own, squares_here(gradients, device)[None]])
        dist.all_reduce(sums)
        means = dict(zip(names, sums, strict=False))
        return means | ({"router_loss": sums[-2]} if routers.weight else {}), sums[-1].sqrt()
