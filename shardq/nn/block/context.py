"""What a block gets besides its input and weights, and what it gives back."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from shardq.nn.attention import Scores
from shardq.nn.samples import Samples


class Sequences(Protocol):
    """The operations in which tokens see each other, for samples that are not whole in the batch.

    The rest of a sample may be in a KV cache, for one. Arguments are those of `attend`,
    `causal_convolution` and `gated_delta_rule`.
    """

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None
    ) -> Tensor: ...

    def convolve(self, input: Tensor, weight: Tensor) -> Tensor: ...

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor: ...


class Context(NamedTuple):
    """Tensors have one row for each flat token."""

    samples: Samples | Sequences
    cos: Tensor | None = None  # Of each pair of values that rotate into each other.
    sin: Tensor | None = None
    query_scales: Tensor | None = None
    # Zero for a token that attends to nothing, as left padding does, and one for the others.
    attending: Tensor | None = None
    layer_input: Tensor | None = None
    key: Tensor | None = None  # An earlier block's, for one that shares them.
    value: Tensor | None = None
    reports_logits: bool = False


class Output(NamedTuple):
    hidden: Tensor
    key: Tensor | None = None  # For later blocks that share them.
    value: Tensor | None = None
    router_logits: Tensor | None = None
    choices: Tensor | None = None
