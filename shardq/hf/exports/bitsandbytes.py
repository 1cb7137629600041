"""An NF4 model as transformers loads it with bitsandbytes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardq._compat.transformers_internals import kept_in_float32, should_convert_module
from shardq.hf import tree
from shardq.hf.adapters import lora_weights
from shardq.hf.exports import base_files, merging, rounding
from shardq.hf.exports.writer import Step, Writer
from shardq.hf.formats import bnb
from shardq.parallel import shards
from shardq.quantize.batches import Batch
from shardq.tensor.nf4 import NF4Tensor


def steps(base: Any, batches: list[Batch] | None) -> Iterator[Step]:
    """With `batches`, the adapter is merged in."""
    layers, merge = dict(tree.base_layers(base)), batches is not None
    packed = _held_by_bitsandbytes(base, layers, merge)
    weights = {tree.join(name, "weight"): name for name in packed}
    replaced = None if batches is None else rounding.update(base, weights, batches)

    def add(make: Callable[[], dict[str, Any]], writer: Writer) -> None:
        for key, tensor in make().items():
            if key in weights:
                writer.add(bnb.write_weight(key, tensor))
            else:
                writer.add({key: merging.decoded_on_host(tensor)})

    untie = merge and merging.ends_differ(base)
    for _, make in merging.gathered(base, merge, untie, replaced):
        yield partial(add, make)
    dense = {name: layer for name, layer in layers.items() if name not in packed}
    if decoded := [name for name, layer in dense.items() if _packed_tensors(layer)]:
        warnings.warn(
            f"{len(decoded)} NF4 modules, such as {decoded[0]}, are written dense. bitsandbytes "
            "holds exactly only nn.Linear weights whose rows are whole blocks of 64 or more, and "
            "vLLM takes the layers that it joins only if all or none are packed.",
            stacklevel=3,
        )
    skipped = [
        n for n, m in dense.items() if tree.plain_class(m) is nn.Linear or isinstance(m, Conv1D)
    ]
    config = base_files.config_of(base, untie)
    config.quantization_config = bnb.write_config(config.dtype, skipped, packed)
    yield partial(base_files.write_configs, config, base)


def _packed_tensors(layer: nn.Module) -> dict[str, NF4Tensor]:
    own = {key: shards.local(tensor) for key, tensor in tree.own_state(layer).items()}
    return {key: shard for key, shard in own.items() if isinstance(shard, NF4Tensor)}


def _held_by_bitsandbytes(base: Any, layers: dict[str, nn.Module], merge: bool) -> list[str]:
    """The layers that are written packed. One whose weight is tied to an earlier one is not."""
    kept_dense, seen = kept_in_float32(base), set[int]()
    copied = {name for name, _ in lora_weights.trained_copies(base)} if merge else set()
    able = {}
    for name, layer in layers.items():
        state, weight = tree.own_state(layer), _packed_tensors(layer).get("weight")
        if tree.plain_class(layer) is nn.Linear:
            able[name] = (
                weight is not None
                and id(state["weight"]) not in seen
                and bnb.can_write(weight)
                and should_convert_module(name, kept_dense)
                and not any(f"{name}.".startswith(f"{copy}.") for copy in copied)
            )
        seen.update(map(id, state.values()))
    left_out = {bnb.joined_name(name) for name in able if not able[name]}
    return [name for name in able if bnb.joined_name(name) not in left_out]
