"""How much memory a block takes, from its spec. The counts are of values, not of bytes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from shardq.format import ceil_div
from shardq.nn.block.spec import MLP, Attention, Block, DeltaRule, Foreign, Mixture, products_of

# A batch of more tokens is *long*: blocks take it in tiles of tokens and in groups of heads.
LONG_TOKENS = 32768
# Each tile decodes the weights again, which is about 1% of the time of so many tokens' products.
TILE_TOKENS = 16384
GROUP_VALUES = 1 << 27  # Of a group's queries.


def tiles_for(tokens: int) -> int:
    return ceil_div(tokens, TILE_TOKENS) if tokens > LONG_TOKENS else 1


def heads_at_once(tokens: int, heads: int, key_heads: int, size: int) -> int:
    """A group has all the heads of some key heads, or some of the heads of one."""
    if tokens <= LONG_TOKENS or tokens * heads * size <= GROUP_VALUES:
        return heads
    most, sharing = max(GROUP_VALUES // (tokens * size), 1), heads // key_heads
    return next(n for n in range(most, 0, -1) if not (n % sharing and sharing % n))


class Sizes(NamedTuple):
    saved: int  # For backward, by each token.
    working: int  # The most that backward holds at once for each token, `saved` included.
    decoded: int  # By the largest product of linear layers.
    weights: int  # Of all the linear layers.
    mixing: int = 0  # The part of `saved` that is the mixer's, which no tile holds.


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
    mixing = saved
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
    return Sizes(saved, working, max(products), sum(products), mixing)


def working_values(spec: Block, tokens: int, ranks: int = 1) -> int:
    """The most that a recomputed block's backward holds at once, beside the block's input.

    `tokens` are a rank's own, and `ranks` share the batch by context parallelism.
    """
    sizes, width, mixed = sizes_of(spec), spec.mixer.output.outputs, spec.mixer.output.inputs
    # The mixer's inputs and its output are there twice: by tokens and by heads.
    exchanged = 0 if ranks == 1 else _exchanged(spec, ranks)
    if (tiles := tiles_for(tokens)) == 1:
        return tokens * (sizes.working + exchanged)
    # With the mixer's input, its joined groups of heads and the gradient of the block's output.
    whole = tokens * (sizes.mixing + 2 * width + mixed + exchanged)
    # The groups are copies. By the time of the tiles, the gradients of their inputs take that room.
    in_groups = tokens * sum(layer.outputs for layer in spec.mixer.projections)
    in_tiles = tokens * (width + mixed) + ceil_div(tokens, tiles) * (sizes.working - sizes.mixing)
    return whole + max(in_groups, in_tiles)


def sent_values(spec: Block, tokens: int, ranks: int) -> int:
    """What a rank with so many `tokens` of its own sends in a block's forward, or its backward."""
    return tokens * _exchanged(spec, ranks) * (ranks - 1) // ranks


def _exchanged(spec: Block, ranks: int) -> int:
    """For each token. With fewer key heads than ranks, each goes to several."""
    mixer = spec.mixer
    if isinstance(mixer, Attention):
        return 2 * mixer.head_size * (mixer.heads + max(mixer.key_heads, ranks))
    if isinstance(mixer, DeltaRule):
        keys = 2 * mixer.key_size * max(mixer.key_heads, ranks)
        return keys + 2 * mixer.value_size * mixer.value_heads
    return 2 * mixer.heads * (mixer.head_size + mixer.value_size)
