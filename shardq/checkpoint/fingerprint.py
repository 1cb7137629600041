"""Recognising frozen weights that a checkpoint leaves out.

A digest is the sum, modulo 2**64, of each value's float32 bits times a number drawn from its row
and one drawn from its column in the whole tensor. Sums split over any sharding, and integers add up
alike on every device. The constants here are part of the checkpoint format.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardq import _world
from shardq._compat.torch_internals import local_part, shard_offsets
from shardq.checkpoint.errors import CheckpointError, on_every_rank, some
from shardq.tensor.nf4 import NF4Tensor, from_packed

_SAMPLED_WEIGHTS = 1 << 20
_MAX_ROW_STRIDE = 63
_CHUNK_WEIGHTS = 1 << 21


def take(tensors: dict[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    """Each tensor's fingerprint, the same on every rank. A collective."""
    with on_every_rank():
        mine = {name: _measure(tensor.detach()) for name, tensor in tensors.items()}
    everyone = _world.gather(mine)
    prints = {}
    for name, tensor in tensors.items():
        # Replicas of a shard count once.
        parts = {ranks[name] for ranks in everyone}
        digest = sum(digest for _, digest in parts) % 2**64
        prints[name] = {"shape": tuple(tensor.shape), "digest": digest}
    return prints


def check(saved: dict[str, dict[str, Any]], found: dict[str, dict[str, Any]]) -> None:
    if different := [name for name in saved if saved[name]["digest"] != found[name]["digest"]]:
        raise CheckpointError(
            "The checkpoint was saved without its frozen base, and this model's base is a "
            f"different one: {some(different)}. Load the same pretrained weights, with the same "
            "dtype and quantization options, before load_checkpoint."
        )


def _measure(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    """The offsets of this rank's shard, and its part of the digest."""
    shard = local_part(tensor)
    packed = isinstance(shard, NF4Tensor)
    if shard.numel() == 0:
        return (), 0
    offsets = shard_offsets(tensor) if isinstance(tensor, DTensor) else (0,) * tensor.dim()
    whole = tensor.shape
    if isinstance(shard, NF4Tensor) and shard._form == "transposed":
        # Measured along the rows that it stores.
        shard, offsets = shard.mT, (*offsets[:-2], offsets[-1], offsets[-2])
        whole = torch.Size((*whole[:-2], whole[-1], whole[-2]))
    width = shard.shape[-1] if shard.dim() else 1
    rows = _row_numbers(whole, shard.shape, offsets)
    # Decoding is the slow part, and a change to a quantized matrix reaches nearly all its rows.
    stride = min((tensor.numel() // _SAMPLED_WEIGHTS) | 1, _MAX_ROW_STRIDE) if packed else 1
    chosen = (rows % stride == 0).nonzero().flatten().to(shard.device)
    row_keys = _keys(2 * rows).to(shard.device)
    column_keys = _keys(2 * (torch.arange(width) + sum(offsets[-1:])) + 1).to(shard.device)
    digest = torch.zeros((), dtype=torch.int64, device=shard.device)
    for index in chosen.split(max(1, _CHUNK_WEIGHTS // width)):
        values = _decode(shard, index, width)
        digest += ((values.view(torch.int32) * column_keys).sum(1) * row_keys[index]).sum()
    return offsets, int(digest)


def _row_numbers(whole: torch.Size, part: torch.Size, offsets: tuple[int, ...]) -> torch.Tensor:
    """The number that each row of a shard has in the whole tensor, leading dimensions folded."""
    rows = torch.zeros(1, dtype=torch.int64)
    for size, length, start in zip(whole[:-1], part[:-1], offsets[:-1], strict=True):
        rows = (rows[:, None] * size + torch.arange(start, start + length)).flatten()
    return rows


def _decode(shard: torch.Tensor, index: torch.Tensor, width: int) -> torch.Tensor:
    if isinstance(shard, NF4Tensor):
        shape = torch.Size((len(index), width))
        return from_packed(shard.packed[index], shape, torch.float32, shard.row_format).dequantize()
    return shard.reshape(-1, width)[index].float().contiguous()


def _keys(numbers: torch.Tensor) -> torch.Tensor:
    """An odd, well-mixed 64-bit number for each position. Products wrap around."""
    mixed = numbers + 1
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
        mixed = mixed * multiplier
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
    return mixed | 1
