"""Choosing each next token.

[Note: draws] Each sample has a random generator of its own, on the host, which gives one number for
each token. That number picks a place in the cumulative probabilities. So a sample's draws depend
neither on its batch nor on the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A cumulative sum over a whole vocabulary is slow, so sums of this many tokens are searched first.
_BLOCK = 256


@dataclass
class Reply:
    """One generated continuation."""

    tokens: list[int]  # The new ones, with the stop token.
    log_probs: list[float]  # At the temperature, or at 1 if that is 0, and before top_k and top_p.
    stopped: bool = False  # By a stop token, and not by the limit.


class Sampling(NamedTuple):
    """The arguments of `shardq.generate`."""

    max_new_tokens: int
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_tokens: Iterable[int] | None = None
    seed: int = 0

    def check(self) -> None:
        def require(name: str, is_right: bool, remedy: str) -> None:
            if not is_right:
                raise ValueError(f"{name} is {getattr(self, name)!r}; use {remedy}.")

        for name, least in (("max_new_tokens", 1), ("n", 1), ("top_k", 0)):
            value = getattr(self, name)
            require(name, type(value) is int and value >= least, f"a whole number from {least} up")
        require("seed", type(self.seed) is int, "a whole number")
        heat, share = (x if isinstance(x, int | float) else -1 for x in self[2:5:2])
        require("temperature", 0 <= heat < math.inf, "a positive number, or 0 for the best token")
        require("top_p", 0 < share <= 1, "a number above 0, up to 1")


def choose(logits: Tensor, draws: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability. `draws` are float64, above 0 and up to 1."""
    temperature = settings.temperature or 1
    scaled = logits if temperature == 1 else logits.float() / temperature
    log_probs = scaled.log_softmax(1, dtype=torch.float32)
    if settings.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        tokens = _draw(_truncated(log_probs.exp(), settings.top_k, settings.top_p), draws[:, None])
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


def _truncated(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Tokens that tie with the last one kept are kept too."""
    if 0 < top_k < probs.shape[1]:
        best = probs.topk(top_k, 1).values
        probs = probs * (probs >= best[:, -1:])
    elif top_p < 1:
        best = probs.sort(1, descending=True).values
    if top_p < 1:
        short = (best.cumsum(1) < top_p * probs.sum(1, keepdim=True)).sum(1, keepdim=True)
        probs = probs * (probs >= best.gather(1, short.clamp(max=best.shape[1] - 1)))
    return probs


def _draw(probs: Tensor, draws: Tensor) -> Tensor:
    blocks = F.pad(probs, (0, -probs.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block, draws = _search(blocks.sum(2), draws)
    offset, _ = _search(blocks.take_along_dim(block[..., None], 1)[:, 0], draws)
    return (block * _BLOCK + offset).clamp(max=probs.shape[1] - 1)


def _search(masses: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Which mass each draw falls into, and where within it. NaN gives some valid index."""
    ends = masses.cumsum(1, dtype=torch.float64)
    targets = draws * ends[:, -1:]
    index = torch.searchsorted(ends, targets).clamp(max=masses.shape[1] - 1)
    within = 1 - (ends.gather(1, index) - targets) / masses.gather(1, index)
    return index, within.clamp(1e-30, 1)
