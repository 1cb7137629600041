"""Capturing CUDA graphs, in such a way that a failed capture leaves the process as it was."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardq._compat.lookup import find

_leave_pool = find("torch:_C._cuda_endAllocateToPool")
# torch hands out its streams in turn from a pool of this many.
_STREAMS = 32


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an old model destroys its graphs, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaRecorder:
    """Its graphs share one memory pool. They hold nothing in it, so only one may run at a time."""

    _alive: ClassVar[weakref.WeakSet[CudaRecorder]] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        if len(self._alive) >= _STREAMS:
            gc.collect()  # A model has cycles, so dropping it does not free its stream at once.
        # Destroying a graph can free its stream's cuBLAS workspace, so models share no stream.
        taken = {other._stream for other in self._alive}
        streams = (torch.cuda.Stream(device) for _ in range(_STREAMS))
        self._stream: Any = next((stream for stream in streams if stream not in taken), None)
        if self._stream is None:
            raise RuntimeError(f"{len(taken)} other models hold graphs, and all the streams")
        self._alive.add(self)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # For the same reason, they die together.
        # A replay may still be running in the pool when that is freed.
        weakref.finalize(self, torch.cuda.synchronize, device).atexit = False

    def rehearse(self, function: Callable[[], Any]) -> None:
        """Libraries allocate their workspaces at a stream's first use, which no graph may hold."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream), torch.random.fork_rng([self._device]):
            function()
        current.wait_stream(self._stream)
        torch.cuda.empty_cache()  # No other stream could reuse what this one has cached.

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the kernels, and what `function` returned."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            # Other threads, such as NCCL's watchdog, go on calling CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = function()
            finally:
                self._end(graph)
        return graph.replay, results

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch then leaves the allocator and the random generator in their capture modes. Only
            # the end of a capture that succeeds takes the generator out of it.
            with suppress(RuntimeError):
                _leave_pool(self._device.index, self._pool)
            self._graphs.append(clean := torch.cuda.CUDAGraph())
            clean.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            clean.capture_end()
            raise

    def borrow(self, tensor: Tensor) -> Tensor:
        """A view of a tensor in the pool that does not keep later graphs from using its memory."""
        storage = tensor.untyped_storage()
        interface = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),)}
        interface |= {"typestr": "|u1", "version": 2}  # type: ignore[dict-item]
        bytes_ = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(bytes_.untyped_storage(), *place)
