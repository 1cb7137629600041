"""The GPU allocator's settings, peak memory, and what to do when there is too little."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from shardq.finetune.options import Options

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


@contextmanager
def naming_remedies(options: Options) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        opening = ". ".join(str(error).split(". ")[:3])
        raise MemoryError(f"{opening}.\n{remedies(options)}") from error


def remedies(options: Options) -> str:
    """The flags not yet in use, cheapest first."""
    rows = options.micro_batch_size
    flags = {
        f"--micro-batch-size {rows // 2} (the results stay the same)": rows > 1,
        "--dtype bf16 (for a new run)": options.dtype == "fp32",
        "--activations recompute": options.activations == "keep",
        "--activations offload": options.activations != "offload",
        "more GPUs, or a larger --shard-size": True,
        "--cpu-offload": not options.cpu_offload,
        f"a --seq-len below {options.seq_len}": True,
    }
    listed = "".join(f"\n  {flag}" for flag, helps in flags.items() if helps)
    return f"To use less memory, try:{listed}\n--plan GPUS predicts the effect of each."
