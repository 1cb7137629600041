"""Starting Triton: whether it can run here, and doing its slow first steps in the background."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading

import torch
import triton

_threads: list[threading.Thread] = []


@triton.jit
def _empty_kernel():
    pass


def check_toolchain() -> None:
    """Raise if Triton cannot build the C modules through which it talks to the driver."""
    helpers = triton.runtime.driver.active.utils  # built now, or read from Triton's cache
    # Where no one launcher serves all kernels, as in Triton 3.6, a new kernel needs a build too.
    if not hasattr(helpers, "launch") and not triton.knobs.build.impl:
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            raise RuntimeError(f"Failed to find a C compiler: {' or '.join(compilers)}.")


def _compile(device: torch.device) -> None:
    # Whatever fails here fails again at the first real launch, which reports it.
    with contextlib.suppress(Exception), torch.cuda.device(device):
        _empty_kernel.warmup(grid=(1,), enable_fp_fusion=False)  # if unset, Triton may warn


def warm_up(device: torch.device) -> None:
    """Before its first kernel, Triton hashes its 400 MB library."""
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
