"""The cross-entropy of the target tokens."""

from __future__ import annotations

from torch import Tensor

from shardq.objectives.base import Objective, Targets


class Supervised(Objective):
    def sums(self, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        return {"loss": -values.sum()}
