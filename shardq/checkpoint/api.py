"""`save_checkpoint` and `load_checkpoint`."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardq import _world
from shardq._compat.torch_internals import local_part
from shardq.checkpoint import fingerprint, folder, optimizer_state, packings, tensors, values
from shardq.checkpoint.errors import CheckpointError, on_every_rank, some
from shardq.checkpoint.model_state import ModelState
from shardq.tensor.fsdp import wait_for_uploads
from shardq.tensor.nf4 import NF4Tensor
from shardq.tensor.packing import check_cuts, repack_

_MODEL = "model."


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    include_frozen: bool = True,
) -> None:
    """Save a model, its optimizer and `extra` in the folder `path`. Call it on every rank.

    A checkpoint already at `path` stays loadable until the new one is whole.

    Args:
        extra: rank 0's is saved. Tensors and plain Python values, nested in any way.
        include_frozen: if false, frozen parameters are replaced by a fingerprint, and the
            checkpoint loads only into a model that already holds the same ones.

    Raises:
        CheckpointError: on every rank, if any rank fails.
    """
    with on_every_rank():
        path = Path(path)
        state = ModelState(model)
        sharded: dict[str, torch.Tensor] = {}
        optimizer_record = None
        if optimizer is not None:
            sharded, optimizer_record = optimizer_state.split(optimizer, state.name_of)
        frozen = {} if include_frozen else _frozen(state, optimizer)
        sharded |= {_MODEL + n: t.detach() for n, t in state.tensors.items() if n not in frozen}
    _require_agreement(
        {key: tuple(tensor.shape) for key, tensor in (sharded | frozen).items()},
        "The ranks hold different models or optimizers, or passed different options.",
    )
    record = {
        "model": state.objects,
        "frozen": fingerprint.take(frozen),
        "packings": packings.describe(state.tensors),
        "optimizer": optimizer_record,
        "extra": extra,
    }
    try:
        _write(path, sharded, record)
    finally:
        if _world.rank() == 0:
            with suppress(OSError):
                folder.discard_unused(path)
    _world.gather(None)  # No rank returns to a folder that is still changing.


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load the checkpoint at `path` in place and return its `extra`. Call it on every rank.

    The world size, the mesh and the device need not be those of the save. Checksums, names, shapes
    and the frozen base are checked before the model or the optimizer changes. Tensors in `extra`
    come back on the CPU.

    Raises:
        CheckpointError: on every rank, if any rank fails.
    """
    with on_every_rank():
        manifest = folder.read(Path(path))
    _require_agreement(manifest.files, f"The ranks see different checkpoints at {path}.")
    with on_every_rank():
        folder.verify(manifest, _world.rank(), _world.size())
    with on_every_rank():
        reader, record = tensors.Reader(manifest.data), values.read(manifest.data)
        state, stored = ModelState(model), reader.stored()
        _check_fit(state, stored, record, path)
        frozen = {name: state.tensors[name] for name in record["frozen"]}
        changes = packings.differences(state.tensors, record.get("packings"))
        for name, change in changes.items():
            check_cuts(state.tensors[name], change)
        to_reread = {
            name: change
            for name, change in changes.items()
            if name in frozen and packings.can_reread(frozen[name], change)
        }
        moments: dict[str, torch.Tensor] = {}
        if optimizer is not None:
            moments, optimizer_dict = optimizer_state.allocate(
                optimizer, state.name_of, record["optimizer"], stored
            )
    wait_for_uploads(state.tensors.values())
    _check_base({name: t for name, t in frozen.items() if name not in to_reread}, record)
    if to_reread:
        with on_every_rank():
            packings.reread_(model, {name: (frozen[name], to_reread[name]) for name in to_reread})
        _check_base({name: frozen[name] for name in to_reread}, record)
    with on_every_rank():
        for name in changes.keys() - frozen.keys():
            repack_(state.tensors[name], changes[name])
        targets = {_MODEL + n: t.detach() for n, t in state.tensors.items() if n not in frozen}
        for shard in map(local_part, targets.values()):
            if isinstance(shard, NF4Tensor):
                # Columns may arrive in pieces, and a row cannot hold both old and new scales.
                shard.zero_()
        reader.read_into(targets | moments)
    with on_every_rank():
        state.finish_load(record["model"])
        if optimizer is not None:
            optimizer.load_state_dict(optimizer_dict)
    return record["extra"]


def _check_base(frozen: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
    found = fingerprint.take(frozen)
    with on_every_rank():
        fingerprint.check({name: record["frozen"][name] for name in found}, found)


def _frozen(state: ModelState, optimizer: Optimizer | None) -> dict[str, torch.Tensor]:
    # A parameter that was frozen after some training can no longer be had from the base.
    trained = {id(p) for p, fields in optimizer.state.items() if fields} if optimizer else set()
    return {
        name: tensor
        for name, tensor in state.tensors.items()
        if isinstance(tensor, nn.Parameter) and not (tensor.requires_grad or id(tensor) in trained)
    }


def _write(path: Path, sharded: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
    leader, data = _world.rank() == 0, path
    with on_every_rank():
        if leader:
            encoded = values.encode(record)
            data = folder.begin(path)
            try:
                (data / values.FILE).write_bytes(encoded)
            except OSError as error:
                raise CheckpointError(f"Could not write {data / values.FILE}: {error}") from error
    data = path / _world.gather(data.name)[0]
    tensors.write(sharded, data)
    with on_every_rank():
        mine = tensors.written_by(_world.rank(), data)
        if leader:
            mine += [data / tensors.INDEX, data / values.FILE]
        sealed = {file.name: folder.seal(file) for file in mine}
    files = {name: entry for part in _world.gather(sealed) for name, entry in part.items()}
    with on_every_rank():
        if leader:
            folder.commit(folder.Manifest(data, files))


def _require_agreement(facts: dict[str, Any], problem: str) -> None:
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
    if len(set(_world.gather(digest))) > 1:
        everyone = _world.gather(facts)
        differing = {
            key
            for theirs in everyone
            for key in theirs.keys() | facts.keys()
            if theirs.get(key) != facts.get(key)
        }
        raise CheckpointError(f"{problem} They disagree on {some(differing)}.")


def _check_fit(
    state: ModelState,
    stored: dict[str, torch.Tensor],
    record: dict[str, Any],
    path: str | os.PathLike[str],
) -> None:
    shapes = {name: entry["shape"] for name, entry in record["frozen"].items()}
    shapes |= {k[len(_MODEL) :]: tuple(t.shape) for k, t in stored.items() if k.startswith(_MODEL)}
    saved, wanted = {*shapes, *record["model"]}, {*state.tensors, *state.objects}
    problems = []
    if wanted - saved:
        problems.append(f"the checkpoint lacks {some(wanted - saved)}")
    if saved - wanted:
        problems.append(f"the model lacks {some(saved - wanted)}")
    if reshaped := [
        f"{name} (saved {shapes[name]}, model {tuple(tensor.shape)})"
        for name, tensor in state.tensors.items()
        if name in shapes and shapes[name] != tuple(tensor.shape)
    ]:
        problems.append(f"shapes differ for {some(reshaped)}")
    if problems:
        raise CheckpointError(
            f"The checkpoint at {path} does not fit the model: {'; '.join(problems)}. "
            "Build the model as it was when saving, with the same adapters and tied weights."
        )
