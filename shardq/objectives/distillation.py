"""The divergence from a teacher, over the whole vocabulary at each target."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from shardq.nn.loss import Logits, token_divergences
from shardq.objectives.base import Objective, Targets


@dataclass
class Distillation(Objective):
    reverse: bool  # KL(student || teacher), and otherwise KL(teacher || student).
    temperature: float

    def per_token(self, logits: Logits, targets: Tensor, teacher: Logits | None = None) -> Tensor:
        assert teacher is not None
        if len(teacher.hidden) != len(logits.hidden):
            raise ValueError(
                "only one of the student and the teacher can split its tokens over ranks, for the "
                "reason that an earlier warning gives; train without context parallelism"
            )
        # Models with one tokenizer may pad their heads to different sizes.
        words = min(logits.vocabulary, teacher.vocabulary)
        own, taught = (each.first(words).at(self.temperature) for each in (logits, teacher))
        return token_divergences(own, taught, self.reverse)

    def sums(self, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        return {"loss": values.sum()}
