"""Keeping the blocks' inputs on the host until backward. Copies run beside the computation."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Parked:
    """A tensor on its way to the host, on the host, or on its way back.

    GPU memory is taken and freed only on the computing stream, and freed only once that stream has
    waited for the copy. `record_stream` would hold it for as long as the host runs ahead.
    """

    def __init__(self, tensor: Tensor, earlier: _Parked | None) -> None:
        self.device, self.earlier = tensor.device, earlier
        self.tensor: Tensor | None = tensor.detach()
        self.host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._copied: torch.cuda.Event | None = None
        self._copy(self.host, self.tensor)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self.device.type != "cuda":
            target.copy_(source)
            return
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self._copied)
            self._copied = None

    def leave_device(self) -> None:
        self._wait()
        self.tensor = None

    def start_return(self) -> None:
        if self.tensor is None:
            self.tensor = torch.empty_like(self.host, device=self.device)
            self._copy(self.tensor, self.host)

    def take(self) -> Any:
        self.start_return()
        self._wait()
        if self.earlier is not None:
            self.earlier.start_return()
        return self.tensor

    def __del__(self) -> None:
        self._wait()


class Offloader:
    def __init__(self) -> None:
        self._latest: weakref.ref[_Parked] | None = None

    def __reduce__(self) -> Any:
        return Offloader, ()

    def saving(self, hidden: Tensor) -> saved_tensors_hooks:
        """Offload `hidden` if it is saved. Saved weights stay where FSDP2 manages them."""
        address = hidden.data_ptr()

        def pack(tensor: Tensor) -> Any:
            if type(tensor) is not Tensor or tensor.data_ptr() != address:
                return tensor.detach()
            earlier = self._latest() if self._latest else None
            if earlier is not None:
                earlier.leave_device()
            parked = _Parked(tensor, earlier)
            self._latest = weakref.ref(parked)
            return parked

        return saved_tensors_hooks(pack, lambda x: x.take() if isinstance(x, _Parked) else x)
