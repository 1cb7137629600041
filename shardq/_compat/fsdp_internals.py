"""What FSDP2 keeps about a parameter's bytes, which has to be dropped when their number changes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from shardq._compat.lookup import find
from shardq._compat.torch_internals import _fsdp_groups, local_part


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
        vars(record).pop("_unsharded_param", None)
        record.reset_sharded_param()
