"""What FSDP2 keeps about a parameter's bytes, and how each release takes them for an all-gather.

[Note: short shards] Where the ranks do not divide a weight's rows, the last ranks hold fewer and
must pad what they send. FSDP2 checks that a plain tensor then has the *dense* padded shape, which
packed rows never have. `AllGatherInput` is exempt. Releases without it use an input only through
`size()` and `view(-1)`, so there a short rank sends a stand-in whose size passes the check.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from shardq._compat.lookup import find
from shardq._compat.torch_internals import _fsdp_groups, local_part


@cache
def all_gather_record() -> Any:
    """torch's `AllGatherInput`, or something false. Importing FSDP2 is slow, so this waits."""
    return find("torch.distributed.fsdp.experimental:AllGatherInput")


class _PackedShape(tuple):
    def __ne__(self, other: object) -> bool:
        return False


class _PaddedRows:
    def __init__(self, rows: Tensor) -> None:
        self.view, self.size = rows.view, lambda: _PackedShape(rows.shape)


def all_gather_input(rows: Tensor, padded: bool) -> Any:
    """What `fsdp_pre_all_gather` returns to have `rows` gathered. See [Note: short shards]."""
    if record := all_gather_record():
        return record(rows, dim=0)
    return _PaddedRows(rows) if padded else rows


def _record_of(parameter: Tensor) -> Any:
    """FSDP2's record of a parameter, sharded or gathered. None if it has none."""
    states = find("torch.distributed._composable_state:_module_state_mapping") or {}
    for reference in list(states.values()):
        for group in _fsdp_groups(reference()):
            for record in group.fsdp_params:
                gathered = getattr(record, "_unsharded_param", None)
                if parameter is record.sharded_param or parameter is gathered:
                    group._to_sharded()
                    return record
    return None


@contextmanager
def changing_bytes(parameter: Tensor) -> Iterator[Tensor]:
    """Gives this rank's shard. FSDP2 then pads and pins it again, and gathers it as if new."""
    record = _record_of(parameter)
    yield local_part(parameter if record is None else record.sharded_param)
    if record is not None:
        record.all_gather_outputs = []
        getattr(record, "_extension_layouts_by_key", {}).clear()
        vars(record).pop("_unsharded_param", None)
        record.reset_sharded_param()
