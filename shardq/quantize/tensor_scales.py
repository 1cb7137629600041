"""Giving NVFP4 weights the one tensor scale that servers need, after their rows were packed alone.

A server multiplies by a module's query, key and value, or gate and up, as one matrix with one
tensor scale. So all the weights under one parent module share theirs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from shardq import _world
from shardq._compat.torch_internals import local_part
from shardq.kernels import reference
from shardq.tensor.nf4 import NF4Tensor


def share_(weights: Mapping[str, Tensor], collective: bool = False) -> None:
    """`weights` go by their qualified names. With `collective`, all ranks call this together."""
    siblings = defaultdict(list)
    for name, weight in weights.items():
        shard = local_part(weight)
        held = shard.numel() > 0 and not shard.is_meta
        if held and isinstance(shard, NF4Tensor) and shard.row_format.has_tensor_scale:
            # PEFT puts a layer one level down.
            siblings[tuple(name.replace(".base_layer.", ".").split(".")[:-2])].append(shard)
    largest = {
        parent: max(float(reference.largest_factor(w.packed, w.row_format)) for w in shards)
        for parent, shards in siblings.items()
    }
    everyone = _world.gather(largest) if collective else [largest]
    for parent, shards in siblings.items():
        factor = max(each.get(parent, 0.0) for each in everyone)
        for shard in shards:
            reference.rebase_(shard.packed, shard.row_format, factor)
