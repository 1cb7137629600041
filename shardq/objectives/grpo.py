"""Group relative policy optimization (Shao et al., 2024), and its DAPO, Dr. GRPO and GSPO forms."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from shardq.nn.loss import Logits, token_log_probs
from shardq.objectives.base import REFERENCE, Objective, Targets

# The columns: the reply's advantage, the token's weight in the loss, and its log-probability under
# the sampler, and under the training pass before the first update on this reply.
ADVANTAGE, WEIGHT, SAMPLED, OLD = "advantage", "weight", "sampled", "old"
_LEAST_SPREAD = 1e-4
# The most that the correction for the sampler may multiply a token's loss by.
_LARGEST_CORRECTION = 3.0


def advantages(rewards: Tensor, scale: str) -> Tensor:
    """From `rewards` of shape (groups, replies). NaN stands for no reward, and gets 0."""

    def spread(values: Tensor) -> Tensor:
        squares = (values - values.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        return (squares / (values.isfinite().sum(1, keepdim=True) - 1)).sqrt() + _LEAST_SPREAD

    # A mean of equal numbers may be rounded, but one of zeros is not.
    gaps = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    found = gaps - gaps.nanmean(1, keepdim=True)
    if scale != "none":
        found = found / spread(rewards if scale == "group" else rewards.view(1, -1))
    return found.nan_to_num(0)


def token_weights(form: str, lengths: Tensor, max_new_tokens: int) -> Tensor:
    """What a token of each of a step's replies counts for. A masked reply has length 0."""
    lengths = lengths.double()
    if form == "dapo":
        return 1 / lengths.sum().clamp(min=1).expand_as(lengths)
    if form == "dr-grpo":
        return torch.full_like(lengths, 1 / (len(lengths) * max_new_tokens))
    return 1 / (len(lengths) * lengths.clamp(min=1))


@dataclass(kw_only=True)
class GRPO(Objective):
    temperature: float
    clip: tuple[float, float]  # How far the ratio to the old policy may fall, and rise.
    by_reply: bool  # GSPO: the ratio is the geometric mean over a reply.
    reuses: bool  # Whether replies serve several updates. If not, the old policy is this one.
    correction: str  # For the gap to the sampler: by "token", by "reply", or "none".
    kl_beta: float

    def __post_init__(self) -> None:
        self.needs_reference = bool(self.kl_beta)
        self.columns = (ADVANTAGE, WEIGHT, SAMPLED, *[OLD] * self.reuses)
        self.names = ("loss", "sampler_gap", "sampler_capped")
        self.names += ("clipped",) * self.reuses + ("kl",) * self.needs_reference

    def per_token(self, logits: Logits, targets: Tensor, teacher: Logits | None = None) -> Tensor:
        return token_log_probs(logits.at(self.temperature), targets)

    def sums(self, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        columns, owners = targets.columns, targets.owners
        old = columns[OLD] if self.reuses else values.detach()
        log_ratio = values - old
        if self.by_reply:
            lengths = targets.by_sample(torch.ones_like(old)).clamp(min=1)
            ratio = targets.spread(targets.by_sample(log_ratio) / lengths).exp()
        else:
            ratio = log_ratio.exp()
        gain = ratio * columns[ADVANTAGE]
        limited = ratio.clamp(1 - self.clip[0], 1 + self.clip[1]) * columns[ADVANTAGE]
        losses = -torch.minimum(gain, limited)

        gaps = old - columns[SAMPLED]
        factors = (targets.by_sample(gaps)[owners] if self.correction == "reply" else gaps).exp()
        capped = factors > _LARGEST_CORRECTION
        if self.correction != "none":
            instead = _LARGEST_CORRECTION if self.correction == "token" else 0
            losses = losses * factors.masked_fill(capped, instead)

        found = {"sampler_gap": gaps.abs(), "sampler_capped": capped, "clipped": limited < gain}
        if self.kl_beta:
            # Schulman's k3. The ratio makes its gradient an unbiased one of KL(model || reference).
            to_reference = columns[REFERENCE] - values
            found["kl"] = (to_reference.expm1() - to_reference) * log_ratio.exp()
            losses = losses + self.kl_beta * found["kl"]
        found["loss"] = losses * columns[WEIGHT]
        return {name: found[name].float().sum() for name in self.names}
