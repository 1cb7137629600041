"""Direct preference optimization (Rafailov et al., 2023)."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from shardq.objectives.base import REFERENCE, Objective, Targets


@dataclass
class DPO(Objective):
    """Each chosen sample is followed by its rejected one."""

    beta: float
    names = ("loss", "margin", "accuracy", "chosen_reward", "rejected_reward")
    needs_reference = True

    def count(self, samples: int, targets: int) -> float:
        return samples / 2

    def sums(self, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        gains = targets.by_sample(values) - targets.by_sample(targets.columns[REFERENCE])
        chosen, rejected = (self.beta * gains).view(-1, 2).T
        margins = chosen - rejected
        by_pair = (-F.logsigmoid(margins), margins, (margins > 0).float(), chosen, rejected)
        return {name: each.sum() for name, each in zip(self.names, by_pair, strict=True)}
