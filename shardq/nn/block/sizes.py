"""How much memory a block takes, from its spec. The counts are of values, not of bytes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from shardq.nn.block.spec import MLP, Attention, Block, DeltaRule, Foreign, Mixture, products_of


class Sizes(NamedTuple):
    saved: int  # For backward, by each token.
    working: int  # The most that backward holds at once for each token, `saved` included.
    decoded: int  # By the largest product of linear layers.
    weights: int  # Of all the linear layers.


@functools.cache
def sizes_of(spec: Block) -> Sizes:
    mixer, feed_forward = spec.mixer, spec.feed_forward
    width, mixed = mixer.output.outputs, mixer.output.inputs
    joined = sum(layer.outputs for layer in mixer.projections)
    if isinstance(mixer, Attention):  # A head's norm needs the projection's output too.
        saved = joined * (2 if mixer.query_norm else 1) + mixed * (1 + 2 * mixer.gated)
    elif isinstance(
        mixer, DeltaRule
    ):  # Before and after the convolution, as heads, and the gating.
        saved = 3 * joined + 3 * mixed
    else:
        saved = joined + 3 * mixer.heads * mixer.head_size + 2 * mixed
    saved += width * (2 + sum(norm is not None for norm in spec.norms))

    middle, spread = 4 * width if isinstance(feed_forward, Foreign) else 0, 0
    dense = feed_forward.shared if isinstance(feed_forward, Mixture) else feed_forward
    if isinstance(dense, MLP):
        middle = dense.output.inputs
    if isinstance(feed_forward, Mixture):
        middle += feed_forward.router.top_k * feed_forward.experts.width
        spread = feed_forward.router.top_k * width  # A token's gradient from each of its experts.
    saved += 3 * middle
    # The gate's backward reads one more tensor of the middle's width, and writes two.
    working = saved + 2 * middle + width + spread
    products = [sum(layer.inputs * layer.outputs for layer in some) for some in products_of(spec)]
    return Sizes(saved, working, max(products), sum(products))
