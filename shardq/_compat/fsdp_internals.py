"""What shardq expects of FSDP2: how it takes packed rows, and what it keeps about a parameter.

[Note: short shards] Where the ranks do not divide a weight's rows, the last ranks hold fewer and
must pad what they send. FSDP2 checks that a plain tensor then has the *dense* padded shape, which
packed rows never have. `AllGatherInput`, from torch 2.16 on, is exempt. Earlier releases get a
stand-in whose size passes the check. Every rank sends one, so that if it fails, it fails on all.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat.lookup import Missing, find, unexpected
from shardq._compat.torch_internals import _fsdp_groups, local_part

_RECORD = "torch.distributed.fsdp.experimental:AllGatherInput"
_RECORD_SINCE = "2.16"


@cache
def all_gather_record() -> Any:
    """torch's `AllGatherInput`, or something false. Importing FSDP2 is slow, so this waits."""
    if record := find(_RECORD):
        try:
            record(torch.empty(0), dim=0)
        except TypeError as error:
            raise unexpected("torch", f"{_RECORD} takes other arguments than before") from error
    return record


def require_any_dimension() -> None:
    if not all_gather_record():
        raise NotImplementedError(
            "Packed NF4 weights placed with Shard(1) or a later dimension need the AllGatherInput "
            f"of torch {_RECORD_SINCE}, which this torch ({torch.__version__}) lacks. Install that "
            "release, or have shard_placement_fn return Shard(0) or None for them."
        )


class _PackedShape(tuple):
    def __ne__(self, other: object) -> bool:
        return False


class _PaddedRows:
    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def size(self) -> _PackedShape:
        return _PackedShape(self._rows.shape)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rows, name)


def all_gather_input(rows: Tensor, dim: int, uneven: bool) -> Any:
    """What `fsdp_pre_all_gather` returns to have `rows` gathered. See [Note: short shards]."""
    record = all_gather_record()
    # Where a later release has lost it, the call raises, and names those that work.
    if record or (uneven and torch.__version__ >= _RECORD_SINCE):
        return record(rows, dim=dim)
    return _PaddedRows(rows) if uneven else rows


def _require(holder: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(holder, name)]:
        problem = f"shardq needs FSDP2's {type(holder).__name__}.{missing[0]}, which is gone"
        raise unexpected("torch", problem)


def _groups_in(model: nn.Module) -> Iterator[Any]:
    from torch.distributed.fsdp import FSDPModule

    module: Any
    for module in model.modules():
        if isinstance(module, FSDPModule):
            _require(module, "_get_fsdp_state")
            if not hasattr(state := module._get_fsdp_state(), "_fsdp_param_groups"):
                _require(state, "_fsdp_param_group")
            yield from _fsdp_groups(state)


def check_flags(model: nn.Module) -> None:
    """Raise unless a training step can read the settings of FSDP2 that have no getter."""
    for group in _groups_in(model):
        _require(group, "reduce_grads", "post_forward_mesh_info")


# What `drop_from_fsdp` updates, or FSDP2 makes afresh in each step.
_KNOWN_LISTS = (
    *("fsdp_params", "_reduce_scatter_param_indices", "_fsdp_params_deferring_grad_upcast"),
    *("_partial_reduce_output_layout", "_post_forward_indices"),
)


def check_dropping(model: nn.Module) -> None:
    """Raise unless `drop_from_fsdp` knows every place where a group lists its parameters."""
    for group in _groups_in(model):
        _require(group, "fsdp_params", "comm_ctx")
        if hasattr(group, "_reduce_scatter_param_indices"):
            _require(group, "_init_mp_dtypes", "_init_reduce_scatter_param_order")
        records = group.fsdp_params
        for record in records:
            _require(record, "sharded_param", "_post_load_hook_handle")
        for name, held in vars(group).items():
            if name in _KNOWN_LISTS or not isinstance(held, list | set | dict):
                continue
            if any(type(item) in (int, type(records[0])) for item in held):
                raise unexpected(
                    "torch", f"shardq cannot take the adapter out of FSDP2, which now keeps {name}"
                )


def _record_of(parameter: Tensor) -> Any:
    """FSDP2's record of a parameter, sharded or gathered. None if it has none."""
    states = find("torch.distributed._composable_state:_module_state_mapping")
    if isinstance(states, Missing) and local_part(parameter) is not parameter:
        states()
    for reference in list((states or {}).values()):
        for group in _fsdp_groups(reference()):
            _require(group, "fsdp_params", "_to_sharded")
            for record in group.fsdp_params:
                _require(record, "sharded_param", "all_gather_outputs", "reset_sharded_param")
                gathered = getattr(record, "_unsharded_param", None)
                if parameter is record.sharded_param or parameter is gathered:
                    group._to_sharded()
                    return record
    return None


@contextmanager
def changing_bytes(parameter: Tensor) -> Iterator[Tensor]:
    """Gives the sharded parameter. FSDP2 then pads and pins it again, and gathers it as if new."""
    record = _record_of(parameter)
    yield parameter if record is None else record.sharded_param
    if record is not None:
        record.all_gather_outputs = []
        getattr(record, "_extension_layouts_by_key", {}).clear()
        vars(record).pop("_unsharded_param", None)
        record.reset_sharded_param()
