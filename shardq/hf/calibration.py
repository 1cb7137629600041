"""Calibrating a model that may be sharded, and too large to be held in 16 bits.

The model itself never runs. A stock twin of it does, on the meta device but for its embedding and
the block whose turn it is, which every rank holds whole. So adapters, wrappers and FSDP2 play no
part, and ranks need not have the same number of batches.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils.logging import tqdm

from shardq import _world
from shardq._compat.torch_internals import instances, transient_buffers
from shardq.hf import tree
from shardq.hf.load.catalog import Entry
from shardq.parallel import shards
from shardq.quantize import convert
from shardq.quantize.batches import Batch
from shardq.quantize.calibration import Calibrator, Share, unused_head
from shardq.quantize.replay import blocks_of
from shardq.tensor.nf4 import NF4Tensor

# Gives whole, dense tensors of the model by their names. All ranks call it together.
Reader = Callable[[list[str]], Mapping[str, Tensor]]


def calibrate_(
    base: Any, entries: Mapping[str, Entry], batches: list[Batch], device: torch.device
) -> None:
    """Pack again those weights of the loaded `base` that its checkpoint, `entries`, holds finer."""
    state, twin = tree.base_state(base), tree.blank_copy(base)
    weights = improvable(twin, state, entries)
    if not weights:
        warnings.warn(
            "Calibration changes nothing here: no weight is quantized as it loads. "
            "A 4-bit checkpoint keeps its own values; calibrate from the 16-bit one.",
            stacklevel=4,
        )
        return
    sharded = shards.reshard(base)

    def read(names: list[str]) -> dict[str, Tensor]:
        tensors = {name: shards.whole(state[name]) for name in names if name not in weights}
        with shards.together(sharded):
            for name in (name for name in names if name in weights):
                tensors[name] = _stored(entries[name], state[name], device)
        return tensors

    recode_shards_(base, twin, weights, read, batches, device)


def improvable(
    twin: nn.Module, state: Mapping[str, Tensor], entries: Mapping[str, Entry]
) -> dict[str, Tensor]:
    """The weights in `state` that were rounded to 4 bits as they loaded. `twin` is a blank copy."""
    distinct = dict(twin.named_parameters())
    return {
        name: state[name]
        for _, _, name in convert.targets(twin, lambda *_: True)
        if name in distinct
        and isinstance(shard := shards.local(state[name]), NF4Tensor)
        and (shard.row_format.table == "nf4" or shard.row_format.served_as)
        and name in entries
        and entries[name].shape == state[name].shape
        and not all(part.fits(shard.row_format) for part in entries[name].parts)
    }


def recode_shards_(
    base: Any,
    twin: Any,
    weights: Mapping[str, Tensor],
    read: Reader,
    batches: list[Batch],
    device: torch.device,
    updating: bool = False,
) -> None:
    """Overwrite `weights`, which are packed and sharded as in `base`, from what `read` gives.

    `twin` is a blank copy of `base`. `updating` is the `Calibrator`'s.
    """
    sharded = shards.reshard(base)
    state, blocks, head = tree.base_state(base), blocks_of(twin), unused_head(twin, weights)
    for prefix, layer in tree.base_layers(base):
        for name, buffer in transient_buffers(layer).items():
            setattr(twin.get_submodule(prefix), name, buffer.to(device, copy=True))

    def place(tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            owner, _, attribute = name.rpartition(".")
            module = twin.get_submodule(owner)
            if isinstance(getattr(module, attribute), nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=False)
            setattr(module, attribute, tensor)

    def load(names: list[str]) -> None:
        tensors = read(names)
        with shards.together(sharded):
            place((name, _dense(tensors[name].to(device))) for name in names)

    @contextmanager
    def loaded(block: str) -> Iterator[None]:
        blank = tree.base_state(blocks[block], block)
        load(list(blank))
        yield
        place(blank.items())

    never = [*blocks, *(name for name, module in twin.named_modules() if module is head)]
    prefixes = tuple(f"{name}." for name in never)
    load([name for name in state if not name.startswith(prefixes)])
    shares = {name: Share(_packed(w), shards.first_index(w)) for name, w in weights.items()}
    mine = _my_batches(batches) if sharded else batches
    calibrator = Calibrator(
        twin, shares, mine, device, collective=sharded, loaded=loaded, updating=updating
    )
    calibrator.run(partial(tqdm, disable=sharded and _world.rank() > 0))
    for weight in weights.values():
        _equalize_replicas(weight, device)


def _packed(weight: Tensor) -> NF4Tensor:
    shard = shards.local(weight)
    assert isinstance(shard, NF4Tensor)
    return shard


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize().contiguous() if isinstance(tensor, NF4Tensor) else tensor


def _stored(entry: Entry, like: Tensor, device: torch.device) -> Tensor:
    """`entry.read()`, with no second copy of a whole stack on the way."""
    shape = (*like.shape[:-2], *like.shape[:-3:-1]) if entry.transposed else like.shape
    dense = torch.empty(shape, dtype=like.dtype, device=device)
    sizes = [torch.Size(part.shape).numel() for part in entry.parts]
    for part, values in zip(entry.parts, dense.view(-1).split(sizes), strict=True):
        values.copy_(part.read().flatten())
    return dense.mT.contiguous() if entry.transposed else dense


def _my_batches(batches: list[Batch]) -> list[Batch]:
    """This rank's turns, if all ranks were given the same batches; otherwise all of its own."""
    tensors = instances(Tensor, [(batch.args, batch.kwargs) for batch in batches])
    outline = [(t.shape, 0 if t.is_floating_point() else int(t.sum())) for t in tensors]
    same = all(other == outline for other in _world.gather(outline))
    return batches[_world.rank() :: _world.size()] if same else batches


def _equalize_replicas(weight: Tensor, device: torch.device) -> None:
    """Replicas solve the same rows, but different kinds of GPU may round differently."""
    if not isinstance(weight, DTensor):
        return
    packed = _packed(weight).packed
    for dim, placement in enumerate(weight.placements):
        if placement.is_replicate() and packed.numel():
            rows = packed.to(device)
            dist.broadcast(rows, group=weight.device_mesh.get_group(dim), group_src=0)
            packed.copy_(rows)
