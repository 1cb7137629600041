"""In a mixture of experts: the routers' auxiliary loss, and how evenly the experts are used.

The loss is the model's own, taken for each sequence without its padding and weighted by its
tokens. So it does not depend on the number of ranks or on the size of a micro-batch.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq.hf import tree
from shardq.hf.optimize.experts import expert_layers, watch_choices

_ROUTER_NAMES = ("gate", "router")


class Routers:
    def __init__(self, base: Any, device: torch.device) -> None:
        layers, self._config = list(expert_layers(base)), base.config.get_text_config()
        self._notes = [watch_choices(layer.outermost) for layer in layers]
        self._count = max((len(layer.experts.down_proj) for layer in layers), default=0)
        self._load = torch.zeros(len(layers), self._count, dtype=torch.long, device=device)
        self._is_watching = False
        self._logits: Any = None

        code = sys.modules[tree.plain_class(base).__module__]
        self._balance: Any = getattr(code, "load_balancing_loss_func", None)
        routers = (getattr(layer.parent, name, None) for layer in layers for name in _ROUTER_NAMES)
        trained = any(
            p.requires_grad for router in filter(None, routers) for p in router.parameters()
        )
        weight = getattr(self._config, "router_aux_loss_coef", None)
        # What the loss counts for beside the objective.
        self.weight: float = weight if trained and weight and self._balance else 0.0

    def keywords(self) -> dict[str, bool]:
        """For the model's forward."""
        if self.weight or getattr(self._config, "output_router_logits", False):
            return {"output_router_logits": bool(self.weight) and self._is_watching}
        return {}

    def note_output(self, output: Any) -> None:
        if self.weight and self._is_watching:
            self._logits = [logits for logits in output.router_logits if logits is not None]

    @contextmanager
    def watching(self, lengths: Sequence[int], shape: torch.Size) -> Iterator[None]:
        """Count the choices of one forward, whose rows have `lengths` tokens before any padding."""
        for notes in self._notes:
            notes.clear()
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
        if any(self._notes):
            ends = torch.tensor([*lengths, *[0] * (shape[0] - len(lengths))])
            real = (torch.arange(shape[1]) < ends[:, None]).long().view(-1, 1)
            real = real.to(self._load.device, non_blocking=True)
            for load, notes in zip(self._load, self._notes, strict=True):
                choices = notes["choices"].long().view(len(real), -1)
                load.index_add_(0, choices.flatten(), real.expand_as(choices).flatten())

    def loss(self, lengths: Sequence[int], shape: torch.Size) -> Tensor:
        """Of the forward that was just watched: each row's loss times its tokens, summed."""
        layers, self._logits = [logits.view(*shape, -1) for logits in self._logits], None
        top = self._config.num_experts_per_tok
        # A rank with no row still has to send gradients through the same modules.
        total = 0 * torch.stack([logits[0, 0] for logits in layers]).float().sum()
        for row, length in enumerate(lengths):
            own = tuple(logits[row, :length].float() for logits in layers)
            total = total + length * self._balance(own, self._count, top)
        return total

    def start_step(self) -> None:
        self._load.zero_()

    def load(self) -> dict[str, float]:
        """Of this step, over all ranks. A collective."""
        if not self._notes:
            return {}
        dist.all_reduce(self._load)
        load = self._load.cpu().double()
        if not load.any():  # The model does not tell its experts the choices.
            return {}
        return {
            "expert_load_max": (load.amax(1) / load.mean(1)).mean().item(),
            "experts_idle": (load == 0).double().mean().item(),
        }
