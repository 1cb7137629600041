"""Sharing out the free memory: to gathered weights first, then to the cache and weights' copies."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from shardq.format import ceil_div
from shardq.generation.cache import PAGE, Cache, bytes_per_sequence, bytes_per_token
from shardq.generation.products import Copies, bytes_of
from shardq.generation.scheduler import Sample
from shardq.kernels.step import has_triton
from shardq.nn.block.spec import Block, Weights

MOST_SEQUENCES = 256
# Up to here the fused products read so much less that they beat those of decoded weights.
_FEW_SEQUENCES = 32
# The sampler's temporaries for each logit, with a sort. Graphs hold a second set of them.
_BYTES_PER_LOGIT = 64
# What copies of weights may take even if the cache then has to queue samples.
_COPIES_SHARE = 1 / 3


class Budget:
    """For `words` logits a token, and blocks of the dtype and device that `like` has."""

    def __init__(
        self,
        specs: Sequence[Block],
        samples: Sequence[Sample],
        words: int,
        like: Tensor,
        free: float,
    ) -> None:
        self._specs, self._like, self._free = specs, like, free
        self._page = max(PAGE * bytes_per_token(specs, like.dtype), 1)
        self._sequence = bytes_per_sequence(specs) + words * _BYTES_PER_LOGIT
        self._slots = min(len(samples), MOST_SEQUENCES)
        pages = sorted((ceil_div(len(s.prompt) + s.most, PAGE) for s in samples), reverse=True)
        self._width = pages[0] if pages else 1
        self._prompt_pages = max((len(sample.prompt) // PAGE + 1 for sample in samples), default=1)
        # A prompt's full pages are shared. One more page for each sample lets them all start.
        shared = sum(len(prompt) // PAGE for prompt in {sample.prompt for sample in samples})
        own = sum(pages) - sum(len(sample.prompt) // PAGE for sample in samples)
        self._pages = min(shared + own, sum(pages[: self._slots])) + self._slots
        self._for_copies: float | None = None

    def _bytes(self, slots: int, pages: int) -> float:
        return (slots + 1) * self._sequence + (pages + 1) * self._page  # With the fillers'.

    def units_that_fit(self, sizes: Sequence[int]) -> int:
        least = self._bytes(1, self._width)
        if least > self._free - 2 * max(sizes):  # Then only replies that stop early can fit.
            least = max(self._free / 2, self._bytes(1, self._prompt_pages))
        room = self._free - least
        if sum(sizes) <= max(room, 0):
            return len(sizes)
        # Two more are under way at a time.
        return sum(total <= room - 2 * max(sizes) for total in accumulate(sizes))

    def spend_on_units(self, sizes: Sequence[int], held: int) -> None:
        self._free -= sum(sizes[:held]) + 2 * max(sizes[held:], default=0)

    def copies_for(self, spec: Block, weights: Weights) -> Copies:
        if self._for_copies is None:
            beyond_one = self._free - self._bytes(1, self._width)
            beyond_all = self._free - self._bytes(self._slots, self._pages)
            self._for_copies = max(beyond_all, beyond_one * _COPIES_SHARE)
        fuses = self._slots <= _FEW_SEQUENCES and has_triton(self._like.device, self._like.dtype)
        choices: tuple[Copies, ...] = ("joined",) if fuses else ("decoded", "joined")
        for copies in choices if self._slots else ():
            if (size := bytes_of(spec, weights, copies, self._like.dtype)) <= self._for_copies:
                self._for_copies, self._free = self._for_copies - size, self._free - size
                return copies
        return "none"

    def cache(self) -> Cache:
        slots = self._slots
        if self._bytes(slots, self._pages) > self._free:
            room = self._free - max(self._free / 2, (self._width + 1) * self._page)
            slots = min(slots, max(int(room / self._sequence) - 1, 1))
        pages = min(self._pages, max(int((self._free - self._bytes(slots, 0)) / self._page), 0))
        width = max(min(self._width, pages), 1)
        return Cache(self._specs, slots, pages, width, self._like.dtype, self._like.device)
