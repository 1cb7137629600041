"""The GPU allocator's settings, peak memory, and what the host has free."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

GIB = 1 << 30
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The file with a cgroup's limit, by its controller. Version 2 names none.
_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def use_expandable_segments() -> None:
    """Batches of varying shape fragment fixed segments. Works only before CUDA starts."""
    chosen = any(name in os.environ for name in ALLOCATOR_VARIABLES)
    if (
        sys.platform == "linux"
        and torch.version.cuda
        and not (chosen or torch.cuda.is_initialized())
    ):
        os.environ.update(EXPANDABLE)


def segments_expand() -> bool:
    """What the allocator does, whatever it was asked."""
    native = torch.cuda.get_allocator_backend() == "native"
    return native and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def free_on_host() -> int:
    """Containers and schedulers such as Slurm set limits that the machine's figure leaves out."""
    free, held = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _LIMITS else ():
            file = _GROUPS / controller / folder.relative_to("/") / _LIMITS[controller]
            with suppress(OSError, ValueError):  # No such file, or "max".
                free = min(free, int(file.read_text()) - held)
    return free


def peaks(device: torch.device) -> dict[str, float]:
    """This rank's memory in GiB: a GPU's peaks since the last call, and the host's now."""
    sizes = {"host_gib": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        sizes["allocated_gib"] = torch.cuda.max_memory_allocated(device)
        sizes["reserved_gib"] = torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
    return {name: round(size / GIB, 4) for name, size in sizes.items()}
