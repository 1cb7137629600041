"""Which device a rank works on."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist


def select(device: torch.device | str | None = None) -> torch.device:
    """Complete `device`, and in a job of several ranks make it the current GPU.

    DeviceMesh picks a rank's GPU only if CUDA has not started, and an import can start it.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(
            f"device is {device}, but this process sees {count} GPUs. "
            "Pass one of them, or check CUDA_VISIBLE_DEVICES."
        )
    in_job = dist.is_initialized() or "LOCAL_RANK" in os.environ
    index = device.index
    if index is None:
        # GPU 0 is current from the start, so only another one shows that the caller has chosen.
        index = torch.cuda.current_device() or (_own_gpu() % count if in_job else 0)
    if in_job:
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _own_gpu() -> int:
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return bound.index
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else dist.get_rank()
