"""A batch as flat tokens with no padding, and where its samples start."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import ceil_div

# Each of these sizes has its own CUDA graph, so they are rounded up to a few values.
_FEWEST_OFFSETS = 32
_LEAST_LONGEST = 2048
_COUNTS_AN_OCTAVE = 16
_SMALLEST_STEP, _LARGEST_STEP = 128, 512


def is_worth_a_plan(length: int) -> bool:
    """cuDNN's attention for whole rows is the fastest, but pauses to plan for each new length.

    That pays for lengths that come again, and for those whose attention takes far longer.
    """
    return length % 256 == 0 or length > 32768


class Samples(NamedTuple):
    """Samples that lie end to end. No token sees another sample's."""

    cu_seqlens: Tensor  # int32: each sample's first token, then the end. The last may be empty.
    firsts: Tensor  # int32: for each token, the first of its sample.
    longest: int  # No sample is longer.
    length: int | None  # Of every sample, if they are all alike.


def samples_of(starts: Tensor, device: torch.device) -> Samples:
    """`starts`, on the host, says whether each token is a sample's first."""
    offsets = F.pad(starts, (0, 1), value=True).nonzero().flatten()
    lengths, tokens = offsets.diff(), len(starts)
    longest = int(lengths.max())
    alike = longest * len(lengths) == tokens
    if not alike:
        longest = min(max(1 << (longest - 1).bit_length(), _LEAST_LONGEST), tokens)
    size = len(offsets) if alike else max(1 << (len(offsets) - 1).bit_length(), _FEWEST_OFFSETS)
    firsts = offsets[starts.cumsum(0) - 1]
    cu_seqlens = F.pad(offsets, (0, size - len(offsets)), value=tokens)
    on_device = (tensor.int().to(device, non_blocking=True) for tensor in (cu_seqlens, firsts))
    return Samples(next(on_device), next(on_device), longest, longest if alike else None)


def rounded_count(tokens: int) -> int:
    """At most a sixteenth more, from 2048 tokens up."""
    step = (1 << tokens.bit_length() - 1) // _COUNTS_AN_OCTAVE
    step = min(max(step, _SMALLEST_STEP), _LARGEST_STEP)
    return ceil_div(tokens, step) * step


class Unpadding:
    """Moves tensors between a batch's (rows, length, ...) and its flat (tokens, ...).

    Args:
        kept: On the host, the positions that become tokens. There is at least one.
        starts: On the host, the positions at which a sample starts.
        rounds: Whether to round the count up with fillers, which are a sample of their own.
    """

    def __init__(self, kept: Tensor, starts: Tensor, rounds: bool, device: torch.device) -> None:
        self.shape, self._device = kept.shape, device
        places = kept.flatten().nonzero().flatten()
        self._real = len(places)
        fillers = rounded_count(self._real) - self._real if rounds else 0
        self.count = self._real + fillers
        self._starts = torch.cat(
            [starts.flatten()[places], torch.arange(fillers, device="cpu") == 0]
        )
        self._places = None
        if fillers or self._real < kept.numel():
            places = F.pad(places, (0, fillers), value=int(places[0]))
            self._places = places.to(device, non_blocking=True)
        self._samples: dict[int | None, Samples] = {}

    def samples(self, chunk: int | None = None) -> Samples:
        """With `chunk`, each sample is cut into pieces of that many tokens."""
        if chunk not in self._samples:
            starts = self._starts
            if chunk:
                tokens = torch.arange(len(starts), device="cpu")
                starts = (tokens - (tokens * starts).cummax(0).values) % chunk == 0
            self._samples[chunk] = samples_of(starts, self._device)
        return self._samples[chunk]

    def places(self) -> Tensor:
        """Each token's index among the batch's flattened positions."""
        if self._places is None:
            return torch.arange(self.count, device=self._device)
        return self._places

    def unpad(self, padded: Tensor) -> Tensor:
        """`padded` may have one row that stands for all."""
        flat = padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return flat if self._places is None else flat.index_select(0, self._places)

    def pad(self, flat: Tensor) -> Tensor:
        """The positions that were dropped hold zeros."""
        if self._places is not None:
            padded = flat.new_zeros(self.shape.numel(), *flat.shape[1:])
            flat = padded.index_put_((self._places[: self._real],), flat[: self._real])
        return flat.unflatten(0, self.shape)
