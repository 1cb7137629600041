"""What earlier tokens leave for later ones: pages of keys and values, and the delta rule's states.

A running sequence has a *slot*, which is its row in the page table and among the states. Slot 0 and
page 0 belong to the fillers that round a batch up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.kernels.generation import kernels_for
from shardq.nn.attention import Scores
from shardq.nn.block.spec import Attention, Block, DeltaRule, LatentAttention
from shardq.nn.precision import autocast_off

PAGE = 64  # Tokens.
# A convolution may look back at so many inputs.
_HISTORY = 3


def _token_shapes(spec: Block) -> list[tuple[int, ...]]:
    """Of a token's key and value."""
    mixer = spec.mixer
    if isinstance(mixer, LatentAttention):
        return [(mixer.heads, mixer.head_size), (mixer.heads, mixer.value_size)]
    stores = isinstance(mixer, Attention) and mixer.shared != "reads"
    return [(mixer.key_heads, mixer.head_size)] * 2 if stores else []  # type: ignore[union-attr]


def _state_shapes(spec: Block) -> list[tuple[int, ...]]:
    """Of a sequence's state, and of its convolution's last inputs."""
    if not isinstance(net := spec.mixer, DeltaRule):
        return []
    channels = 2 * net.key_heads * net.key_size + net.value_heads * net.value_size
    return [(net.value_heads, net.key_size, net.value_size), (_HISTORY, channels)]


def bytes_per_token(specs: Sequence[Block], dtype: torch.dtype) -> int:
    return sum(math.prod(shape) for spec in specs for shape in _token_shapes(spec)) * dtype.itemsize


def bytes_per_sequence(specs: Sequence[Block]) -> int:
    return sum(math.prod(shape) for spec in specs for shape in _state_shapes(spec)) * 4


class Cache:
    """For `slots` sequences of at most `width` pages each, and `pages` in all."""

    def __init__(
        self,
        specs: Sequence[Block],
        slots: int,
        pages: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.slots, self.pages, self.dtype = slots, pages, dtype
        self.longest = width * PAGE
        self.table = torch.zeros(slots + 1, width, dtype=torch.int64, device=device)
        self.pools = [
            [self.table.new_empty(pages + 1, PAGE, *s, dtype=dtype) for s in _token_shapes(spec)]
            for spec in specs
        ]
        self.states = [
            [self.table.new_zeros(slots + 1, *s, dtype=torch.float32) for s in _state_shapes(spec)]
            for spec in specs
        ]

    def _indices(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(rows, device="cpu").to(self.table.device, non_blocking=True).T

    def assign(self, pages: dict[tuple[int, int], int]) -> None:
        """Enter pages into the table, each at a slot and a place in its order."""
        if pages:
            slots, places, numbers = self._indices([(*at, page) for at, page in pages.items()])
            self.table[slots, places] = numbers

    def clear(self, slot: int) -> None:
        for states in self.states:
            for state in states:
                state[slot].zero_()

    def copy(self, slots: list[tuple[int, int]], pages: list[tuple[int, int]]) -> None:
        """Each pair is a target and its source."""
        for pairs, layers in ((slots, self.states), (pages, self.pools)):
            if pairs and any(layers):
                targets, sources = self._indices(pairs)
                for tensor in (tensor for layer in layers for tensor in layer):
                    tensor[targets] = tensor[sources]


class Step:
    """The new tokens of one forward, which lie end to end. All tensors are int64.

    Args:
        owners: For each token, the index of its sequence in this step.
        slots, starts: For each sequence, its slot and its first token. `starts` also has the end.
        longest: No sequence has more new tokens.
    """

    def __init__(
        self,
        cache: Cache,
        positions: Tensor,
        owners: Tensor,
        slots: Tensor,
        starts: Tensor,
        longest: int,
    ) -> None:
        self.cache, self.positions, self.longest = cache, positions, longest
        self.slots, self.starts = slots, starts
        self.places = cache.table[slots[owners], positions // PAGE] * PAGE + positions % PAGE
        if any(cache.states):
            # The convolution's inputs are laid out with each sequence's history before its tokens.
            tokens = torch.arange(len(owners), device=owners.device) + (owners + 1) * _HISTORY
            back = torch.arange(_HISTORY + 1, device=owners.device)
            self.windows = tokens[:, None] - _HISTORY + back
            self.before = self.windows[starts[:-1], :-1]
            self.after = self.windows[starts[1:] - 1, 1:]


class Past(NamedTuple):
    """A block's `Sequences`: it reads what is cached, and adds the new tokens."""

    step: Step
    block: int
    source: int  # The block whose keys and values it attends to.

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        step, cache = self.step, self.step.cache
        for pool, new in zip(cache.pools[self.block], (key, value), strict=False):
            pool.flatten(0, 1).index_copy_(0, step.places, new.to(cache.dtype))
        query, batch = query.to(cache.dtype), (step.slots, step.starts, step.positions)
        with autocast_off(query.device.type):
            stored = *cache.pools[self.source], cache.table
            attention = kernels_for(query).attention
            return attention(query, *stored, *batch, step.longest, tuple(scores), sinks)

    def convolve(self, input: Tensor, weight: Tensor) -> Tensor:
        step, history = self.step, self.step.cache.states[self.block][1]
        inputs = history.new_empty(len(input) + step.before.numel(), input.shape[1])
        inputs[step.before], inputs[step.windows[:, -1]] = history[step.slots], input.float()
        history[step.slots] = inputs[step.after]
        taps = weight[:, 0].T
        if len(taps) > _HISTORY + 1:
            raise NotImplementedError(
                f"The delta rule's convolution has {len(taps)} taps, but the cache serves only "
                f"{_HISTORY + 1}. Call model.generate with return_dict_in_generate=True instead."
            )
        return F.silu((inputs[step.windows[:, -len(taps) :]] * taps).sum(1)).to(input.dtype)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        step, inputs = self.step, (query, key, value, log_decay, strength)
        with autocast_off(query.device.type):
            states = step.cache.states[self.block][0]
            return kernels_for(query).delta_rule(*inputs, states, step.slots, step.starts)
