"""Deciding how many blocks keep their activations and gathered weights.

A pass, from a forward to the end of its backward, that is larger than any before it recomputes
every block and is measured: its peak, and what one block saves. Later passes that are no larger
spend the memory that is free beyond that peak.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardq import _world
from shardq.training.gathers import Gathers

# Left free, for fragmentation and for what varies between batches of one shape.
_SPARE_SHARE, _LEAST_SPARE = 0.1, 1 << 30


class GpuGauge:
    """Bytes of one GPU's memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def pooled(self) -> int:
        """Free within CUDA graphs' pools, where nothing else can use it."""
        segments = (s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))
        return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)

    def usable(self) -> float:
        free, total = torch.cuda.mem_get_info(self.device)
        sharers = _world.local_size() if _world.gpu_is_shared() else 1
        cap = total * torch.cuda.get_per_process_memory_fraction(self.device)
        limit = min(torch.cuda.memory_reserved(self.device) + free / sharers, cap)
        return limit - max(_SPARE_SHARE * limit, _LEAST_SPARE)


def gauge_for(device: torch.device) -> GpuGauge | None:
    """The host has no limit that could be read reliably, so there everything is recomputed."""
    return GpuGauge(device) if device.type == "cuda" else None


class Headroom:
    """What is free beyond the peak of the passes so far, for things that only save time."""

    def __init__(self) -> None:
        self._most_tokens = self._peak = self._pooled = 0
        # What the largest pass added to the bytes that were allocated at its start.
        self._start: int | None = None
        self._working = 0
        self._gauge: GpuGauge | None = None
        self._free: float | None = None  # Asked once a pass, and only if someone wants to know.

    def may_need(self, hidden: Tensor, pooled_bytes: int) -> bool:
        """Whether a pass of more tokens than any before it may not fit beside the graphs' pools."""
        growth = hidden.shape[:-1].numel() / max(self._most_tokens, 1)
        if growth <= 1 or not pooled_bytes or (gauge := gauge_for(hidden.device)) is None:
            return False
        return gauge.allocated() + self._working * growth > gauge.usable() - pooled_bytes

    def begin(self, hidden: Tensor, pooled_bytes: int) -> None:
        is_known = hidden.shape[:-1].numel() <= self._most_tokens
        gauge = gauge_for(hidden.device)
        if gauge is not None and not is_known and self._start is None:
            self._start = gauge.allocated()
        self._gauge = gauge if is_known else None
        self._pooled, self._free = pooled_bytes, None

    def fits(self, size: int) -> bool | None:
        """None until a pass of this size has been seen."""
        if self._gauge is None:
            return None
        if self._free is None:
            self._free = self._gauge.usable() - self._pooled - max(self._peak, self._gauge.peak())
        return size <= self._free

    def end_pass(self, tokens: int, device: torch.device) -> None:
        """Note the peak now, since the caller may reset torch's counter between steps."""
        if tokens > self._most_tokens and (gauge := gauge_for(device)) is not None:
            self._most_tokens, self._peak = tokens, max(self._peak, gauge.peak())
            self._working = gauge.peak() - (self._start or 0)
        self._start = None


@dataclass
class _Pass:
    kind: Hashable
    tokens: int
    length: int
    start: int  # Bytes allocated when it began, and the peak until then.
    earlier_peak: int
    working: int = 0  # The most that it needed on top of `start`.
    block: int = 0  # What one block saves for backward.
    unseen: int = 0  # What the backward of a kept block needs beyond `working`.


class _Weighing:
    """Notes how much a recomputation leaves allocated."""

    def __init__(self, gauge: GpuGauge, measured: _Pass) -> None:
        self._gauge, self._measured = gauge, measured

    def __enter__(self) -> None:
        self._before = self._gauge.allocated()

    def __exit__(self, *_: Any) -> None:
        self._measured.block = max(self._measured.block, self._gauge.allocated() - self._before)


class Budget:
    def __init__(self, blocks: int, gathers: Gathers) -> None:
        self._blocks, self._gathers = blocks, gathers
        self._measured: defaultdict[Hashable, list[_Pass]] = defaultdict(list)
        self._measuring: _Pass | None = None
        self._gauge: Any = None
        self._open = self._is_later = self._has_spent = False

    def begin(self, hidden: Tensor, length: int, kind: Hashable, pooled_bytes: int) -> int:
        """The number of blocks that keep their activations in this forward. A collective."""
        self._gauge = gauge = gauge_for(hidden.device)
        if gauge is None:
            return 0
        # An earlier forward of this pass has had the memory, or never got a backward.
        self._is_later, self._open = self._open, True
        tokens = hidden.shape[:-1].numel()
        alike = [] if self._is_later else self._measured[kind]
        known = [m for m in alike if m.tokens >= tokens and m.length >= length]
        kept = held = 0
        if known:
            like = min(known, key=lambda measured: measured.tokens)
            room = gauge.usable() - pooled_bytes - gauge.allocated() - like.working - like.unseen
            room += self._gathers.held_over_bytes
            block = max(like.block * tokens / like.tokens, 1)
            kept = min(max(int(room / block), 0), self._blocks)
            held = max(int((room - kept * block) / max(self._gathers.unit_bytes, 1)), 0)
        kept, held = self._gathers.agree([kept, held], hidden.device)
        self._gathers.hold(held)
        self._has_spent |= bool(kept or held)
        if not (known or self._is_later):
            if self._has_spent:  # Those passes' cached pieces would fragment this larger one.
                self._has_spent = False
                torch.cuda.empty_cache()
            self._measuring = _Pass(kind, tokens, length, gauge.allocated(), gauge.peak())
        return kept

    @property
    def is_measuring(self) -> bool:
        return self._measuring is not None

    def expect(self, block: int, unseen: int) -> None:
        """A block in tiles never holds what it would if it were kept, so that is estimated."""
        if self._measuring is not None and not self._is_later:
            measured = self._measuring
            measured.block, measured.unseen = (
                max(measured.block, block),
                max(measured.unseen, unseen),
            )

    def weighing(self) -> Any:
        """A context for a block's recomputation."""
        # Only the first forward is weighed, so a pass whose backward never came is not recorded.
        measuring = None if self._is_later else self._measuring
        return _Weighing(self._gauge, measuring) if measuring else nullcontext()

    def end_pass(self) -> None:
        ended, self._measuring, self._open = self._measuring, None, False
        self._gathers.release()
        if ended is None or not ended.block:
            return
        peak = self._gauge.peak()
        ended.working = peak - ended.start
        if peak == ended.earlier_peak:
            # The peak counter is the user's and is never reset, so it gives only an upper bound.
            # So does a smaller pass, grown as attention's scores would.
            for other in self._measured[ended.kind]:
                growth = max(ended.tokens / other.tokens, 1) * max(ended.length / other.length, 1)
                ended.working = min(ended.working, int(other.working * growth))
        self._measured[ended.kind].append(ended)
