"""Merged weights in 4 bits, rounded with calibration. The model stays as it is.

The results are on the host, sharded as the model's weights are. Both functions are collectives if
the model is sharded.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from shardq.hf import calibration, tree
from shardq.hf.exports import merging
from shardq.hf.exports.original import Original
from shardq.parallel import shards
from shardq.quantize import tensor_scales
from shardq.quantize.batches import Batch
from shardq.tensor.nf4 import NF4Tensor, encode_like
from shardq.tensor.packing import Packing, repack_


def update(base: Any, keys: Collection[str], batches: list[Batch]) -> dict[str, Tensor]:
    """Those of the packed weights `keys` that the adapter changes, in their own tables."""
    state, read = tree.base_state(base), _Reader(base, None)
    copies = {key: state[key].detach().to("cpu", copy=True) for key in keys if key in read.adapted}
    if copies:
        device = shards.compute_device(state[next(iter(copies))])
        calibration.recode_shards_(
            base, tree.blank_copy(base), copies, read, batches, device, updating=True
        )
    return copies


def quantize(
    base: Any, packings: Mapping[str, Packing], batches: list[Batch], original: Original
) -> dict[str, Tensor]:
    """The original weights plus the adapter, packed as `packings` says."""
    state, read, sharded = tree.base_state(base), _Reader(base, original), shards.reshard(base)
    copies = {key: state[key].detach().to("cpu", copy=True) for key in packings}
    if not copies:
        return {}
    with shards.together(sharded):
        for key, copy in copies.items():
            repack_(copy, packings[key])
    blank, device = dict.fromkeys(copies), shards.compute_device(state[next(iter(copies))])

    def read_and_round(keys: list[str]) -> dict[str, Tensor]:
        """Plain rounding stands wherever calibration does not reach."""
        tensors = read(keys)
        with shards.together(sharded):
            for key in [key for key in keys if key in blank]:
                shard: Any = shards.local(copies[key])
                rows = tensors[key].narrow(0, shards.first_index(copies[key]), len(shard))
                if shard.numel():
                    shard.packed.copy_(encode_like(rows.to(device), shard).packed)
                del blank[key]
        tensor_scales.share_({key: copies[key] for key in keys if key in copies}, sharded)
        return tensors

    calibration.recode_shards_(base, tree.blank_copy(base), copies, read_and_round, batches, device)
    for key in list(blank):
        read_and_round([key])
    tensor_scales.share_(copies, sharded)
    return copies


class _Reader:
    """Whole tensors with the adapter merged in, by their keys. Calls are collectives."""

    def __init__(self, base: Any, original: Original | None) -> None:
        self._sharded, self._state = shards.reshard(base), tree.base_state(base)
        self._original = original
        self.adapted = {
            key: (name, layer)
            for name, layer in tree.layers(base)
            if tree.is_adapted(layer)
            for key in tree.base_state(layer, name)
        }

    def __call__(self, keys: list[str]) -> dict[str, Tensor]:
        tensors = {key: shards.whole(self._state[key]) for key in keys if key not in self.adapted}
        layers = dict(self.adapted[key] for key in keys if key in self.adapted)
        gathered = {name: merging.clone(layer, shards.whole) for name, layer in layers.items()}
        with shards.together(self._sharded):
            for key, tensor in tensors.items():
                if self._original and isinstance(tensor, NF4Tensor):
                    tensors[key] = self._original(key, tensor)
            for name, layer in gathered.items():
                tensors |= merging.merge(name, layer, keys, self._original)
        return tensors
