"""torch's private count of collectives, which tells which rank the others are waiting for."""

from __future__ import annotations

from shardq._compat.lookup import find

_registry = find("torch.distributed.distributed_c10d:_world")


def collectives_entered() -> int | None:
    """How many this rank has started, in all its groups; None if torch no longer says."""
    try:
        return sum(
            group._get_backend(device)._get_sequence_number_for_group()
            for group in list(_registry.pg_map)
            for device in group._device_types
        )
    except (AttributeError, RuntimeError):
        return None
