"""The GPU allocator's settings, and peak memory."""

from __future__ import annotations

import os
import sys

import psutil
import torch

GIB = 1 << 30
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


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


def peaks(device: torch.device) -> dict[str, float]:
    """This rank's memory in GiB: a GPU's peaks since the last call, and the host's now."""
    sizes = {"host_gib": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        sizes["allocated_gib"] = torch.cuda.max_memory_allocated(device)
        sizes["reserved_gib"] = torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
    return {name: round(size / GIB, 4) for name, size in sizes.items()}
