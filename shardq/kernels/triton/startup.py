"""Starting Triton in the background: before its first kernel, it hashes its 400 MB library."""

from __future__ import annotations

import contextlib
import threading

import torch
import triton

_threads: list[threading.Thread] = []


@triton.jit
def _empty_kernel():
    pass


def _compile(device: torch.device) -> None:
    # Whatever fails here fails again at the first real launch, which reports it.
    with contextlib.suppress(Exception), torch.cuda.device(device):
        _empty_kernel.warmup(grid=(1,), enable_fp_fusion=False)  # if unset, Triton may warn


def warm_up(device: torch.device) -> None:
    if not _threads:
        # A new thread has no current device of its own.
        index = torch.cuda.current_device() if device.index is None else device.index
        thread = threading.Thread(target=_compile, args=(torch.device("cuda", index),))
        thread.start()
        _threads.append(thread)


def wait_for_warm_up() -> None:
    """Triton would otherwise do the same work a second time."""
    for thread in _threads:
        thread.join()
