"""The description of a block. It holds no tensors, so equal specs launch the same kernels.

[Note: weights by name] A part's `name` is its module's path within the block, and the key of its
weight in a `Weights` dictionary. Its other tensors are under that name and a suffix, as in
"mlp.up_proj.bias". A function in place of a weight is a *foreign* part, such as a DoRA layer or one
with a hook: the block calls it, and fuses nothing into it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from shardq.nn.attention import Scores
from shardq.nn.gate import Activation

Weights = dict[str, Any]
# Which of a head's values rotate into each other: those half the rotary width apart, or neighbours.
Rotary = Literal["halves", "pairs"]


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`. With no name, it has no weight."""

    name: str | None
    epsilon: float
    offset: float = 0.0


class Adapter(NamedTuple):
    """LoRA, with its factors at ".down" and ".up"."""

    scale: float
    dropout: float = 0.0


class Linear(NamedTuple):
    """Packed or dense. It may have a ".bias". The first of a product in INT8 has its ".peaks"."""

    name: str
    inputs: int
    outputs: int
    adapter: Adapter | None = None


class Attention(NamedTuple):
    projections: tuple[Linear, ...]  # Side by side, their outputs are queries, keys and values.
    output: Linear
    heads: int
    key_heads: int
    head_size: int
    scores: Scores
    rotary: Rotary | None = "halves"
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    norms_span_heads: bool = False  # One norm over all the heads, instead of one for each.
    sinks: str | None = None
    gated: bool = False  # Each query head is followed by a sigmoid gate for its output.
    values_are_keys: bool = False  # Values are the keys before their norm and rotation.
    shared: Literal["reads", "writes"] | None = None  # Keys and values, between blocks.


class LatentAttention(NamedTuple):
    """DeepSeek's multi-head latent attention: queries, keys and values pass through low ranks."""

    projections: tuple[Linear, Linear]  # To the query's latent, and to the keys' and values'.
    query_norm: Norm | None  # None if the first projection gives the queries themselves.
    query_up: Linear | None
    latent_norm: Norm
    latent_up: Linear
    output: Linear
    heads: int
    head_size: int  # Of queries and keys. It ends with the rotary part, which all keys share.
    rotary_size: int
    value_size: int
    scores: Scores
    rotary: Rotary


class DeltaRule(NamedTuple):
    """A gated delta net. Under its name are ".convolution", ".A_log" and ".dt_bias"."""

    name: str
    # Queries, keys and values; the output's gate; the write strength; the decay. With only two
    # projections, the first pair and the second are each interleaved by key head.
    projections: tuple[Linear, ...]
    norm: Norm
    output: Linear
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


class MLP(NamedTuple):
    projections: tuple[Linear, ...]  # Side by side, their outputs are the gate and then up.
    activation: Activation
    output: Linear


class Router(NamedTuple):
    name: str
    logits: Linear
    top_k: int
    # What turns logits into weights, and whether it sees all of them or only the chosen ones.
    scoring: Literal["softmax", "sigmoid", "softmax of chosen", "sigmoid of chosen"]
    normalized: bool = False  # The chosen weights add up to one.
    scale: float = 1.0
    # DeepSeek's: experts are chosen with ".choice_bias", from the best few of so many groups.
    groups: tuple[int, int] | None = None
    # Gemma 4's: ".input_scale" follows this norm, and ".expert_scales" the choice.
    norm: Norm | None = None


class Experts(NamedTuple):
    """Two stacks, ".gate_up_proj" and ".down_proj". Each may have a ".bias" and an adapter."""

    name: str
    width: int  # Of an expert's middle.
    activation: Activation | None  # None only if they are foreign.
    inputs_first: bool = False
    adapters: tuple[Adapter | None, ...] = (None, None)
    weighs_input: bool = False  # The routing weight multiplies an expert's input, not its output.


class Mixture(NamedTuple):
    router: Router
    experts: Experts
    shared: MLP | Foreign | None = None
    shared_gate: Linear | None = None
    # Gemma 4's: after the shared expert, and before and after the routed ones. Those and the router
    # then read the residual stream itself.
    norms: tuple[Norm, Norm, Norm] | None = None


class Foreign(NamedTuple):
    """A whole feed-forward layer that is only called."""

    name: str


class LayerInput(NamedTuple):
    """Gemma 4's per-layer embedding, gated by the residual stream and added to it."""

    gate: Linear
    activation: Activation
    output: Linear
    norm: Norm


class Block(NamedTuple):
    mixer: Attention | LatentAttention | DeltaRule
    feed_forward: MLP | Mixture | Foreign
    # Before and after the mixer, and before and after the feed-forward layer.
    norms: tuple[Norm | None, ...]
    residual_scale: float = 1.0  # Of what each of the two adds to the residual stream.
    layer_input: LayerInput | None = None
    output_scale: str | None = None


def products_of(spec: Block) -> Iterator[tuple[Linear, ...]]:
    """The linear layers that share each product, apart from small ones that set gates."""
    mixer, feed_forward = spec.mixer, spec.feed_forward
    if isinstance(mixer, DeltaRule):
        yield from ((layer,) for layer in mixer.projections[: len(mixer.projections) // 2])
    else:
        yield mixer.projections
    yield from ((part,) for part in (*mixer, *(spec.layer_input or ())) if isinstance(part, Linear))
    dense = feed_forward.shared if isinstance(feed_forward, Mixture) else feed_forward
    if isinstance(dense, MLP):
        yield from (dense.projections, (dense.output,))
