"""Choosing the CUDA graphs that a block is replayed from.

At first one recording serves all blocks of a kind. That is quick to make for each new size of
batch, but copies weights and activations. Once passes repeat one size, each block gets its own,
which copies neither, except weights that FSDP2 gathers to new addresses.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from weakref import WeakSet

import torch

from shardq.nn.block.context import Output
from shardq.nn.block.sizes import sizes_of
from shardq.training import budget
from shardq.training.recording import Call, Pool, Recording

# This bounds the time and the host memory that recording can take.
_MOST_RECORDINGS = 512
# Passes of one size in a row, before blocks get their own graphs. It grows if sizes change.
_STEADY_PASSES, _PATIENCE = 3, 8


class _Recordings(dict[Hashable, Recording]):
    pool: Pool | None = None


class Graphs:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._shared, self._own = _Recordings(), _Recordings()
        self._size: Hashable = None
        self._repeats, self._steady_at = 0, _STEADY_PASSES
        self._failed = self._has_grown = self._is_open = self._has_warned = False
        # A dropped pool lives on until the forwards that used it have had their backward.
        self._pools: WeakSet[Pool] = WeakSet()
        self._pooled_bytes = self._counted_pools = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Graphs, (self._blocks,)  # A copy records its own.

    def pooled_bytes(self, device: torch.device) -> int:
        """Reserved for the graphs alone, though not allocated."""
        if self._has_grown or len(self._pools) != self._counted_pools:
            if len(self._pools) < self._counted_pools:
                torch.cuda.empty_cache()
            self._pooled_bytes = budget.gauge_for(device).pooled()  # type: ignore[union-attr]
            self._has_grown, self._counted_pools = False, len(self._pools)
        return self._pooled_bytes

    def begin_forward(self, size: Hashable) -> None:
        """A second forward before the first's backward would overwrite resident activations."""
        self._repeats = self._repeats + 1 if size == self._size and not self._is_open else 0
        self._size, self._is_open = size, True
        if self._own and not self._repeats:
            self._steady_at *= _PATIENCE
            self._own = _Recordings()
            torch.cuda.empty_cache()

    def end_pass(self) -> None:
        self._is_open = False

    def drop(self) -> None:
        """Forget all recordings, to free their pools."""
        self._shared, self._own = _Recordings(), _Recordings()
        torch.cuda.empty_cache()

    def run(
        self,
        index: int,
        call: Call,
        keeps: bool,
        is_gathered: bool,
        fits: Callable[[int], bool | None],
    ) -> Output | None:
        """Block `index`'s output, or None if the caller should run it.

        `fits` says whether so many bytes are free beyond what a pass has needed, if it knows.
        """
        if self._failed or not any(tensor.requires_grad for tensor in call.tensors):
            return None
        key, sizes, hidden = (call.kind, keeps), sizes_of(call.spec), call.inputs[0]
        # A pool holds a block's working memory and decoded weights a second time.
        need = hidden.element_size() * (sizes.working * len(hidden) + sizes.weights)
        if self._repeats >= self._steady_at and (keeps or not is_gathered):
            own = *key, index, None if is_gathered else call.addresses()
            held = keeps * self._blocks * hidden.element_size() * sizes.saved * len(hidden)
            # More than a few for each block means that something keeps changing.
            if own not in self._own and len(self._own) < 3 * self._blocks and fits(need + held):
                self._record(self._own, own, call, keeps, True, not is_gathered)
            if own in self._own:
                return self._own[own].replay(call)
        if key not in self._shared and not self._failed:
            has_room = fits(need + call.weight_bytes())
            if has_room and len(self._shared) < _MOST_RECORDINGS:
                self._record(self._shared, key, call, keeps, False, False)
            elif has_room is not None and not self._has_warned:
                self._has_warned = True
                reason = "it has recorded too many sizes" if has_room else "the GPU is too full"
                warnings.warn(
                    f"shardq runs some batches without CUDA graphs, which is slower: {reason}.",
                    stacklevel=1,
                )
        return self._shared[key].replay(call) if key in self._shared else None

    def _record(self, into: _Recordings, key: Hashable, call: Call, *modes: bool) -> None:
        self._has_grown = True
        try:
            into.pool = into.pool or Pool(call.inputs[0].device)
            self._pools.add(into.pool)
            into[key] = Recording(call, into.pool, *modes)
        except RuntimeError as error:
            self._failed = True
            self.drop()
            warnings.warn(f"shardq runs blocks without CUDA graphs: {error}", stacklevel=1)
