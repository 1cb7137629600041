"""What every objective is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardq.nn.loss import Logits, token_log_probs

# The column of the reference's values, for an objective that needs them.
REFERENCE = "reference"


@dataclass
class Targets:
    """The target tokens of one pass, in the order of their values."""

    owners: Tensor  # The number of each token's sample.
    samples: int
    columns: dict[str, Tensor] = field(default_factory=dict)  # Each has a value for every token.

    def by_sample(self, values: Tensor) -> Tensor:
        """Each sample's sum. `index_add` would add in another order each time on a GPU."""
        return torch.where(self._members(), values, 0).sum(1)

    def spread(self, values: Tensor) -> Tensor:
        """For each token, its sample's value. The backward of indexing would use `index_add`."""
        return torch.where(self._members(), values[:, None], 0).sum(0)

    def _members(self) -> Tensor:
        return self.owners == torch.arange(self.samples, device=self.owners.device)[:, None]


class Objective:
    """It returns sums, so a step may be cut into passes and shared among ranks in any way."""

    names: tuple[str, ...] = ("loss",)
    columns: tuple[str, ...] = ()  # Those that the samples must bring.
    needs_reference = False

    def count(self, samples: int, targets: int) -> float:
        """What the sums of a step with so many samples and target tokens are divided by."""
        return targets

    def per_token(self, logits: Logits, targets: Tensor, teacher: Logits | None = None) -> Tensor:
        """The values that `sums` takes. It runs inside the head, while that is gathered."""
        return token_log_probs(logits, targets)

    def sums(self, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        """A sum for each of `names`. That of "loss" is differentiated."""
        raise NotImplementedError
