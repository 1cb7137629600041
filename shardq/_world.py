"""Joining a torchrun job, and making its ranks succeed or fail together."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gpu_is_shared() -> bool:
    """Whether this node runs more ranks than it has GPUs."""
    return 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _fresh_store(timeout: timedelta | None) -> dist.Store:
    """torchrun's store, under a prefix that no earlier attempt at this job has used.

    The store outlives a restart, so new ranks would read the addresses of dead ones. Nodes count
    restarts differently; instead each rank leaves a nonce, which rank 0 answers with the prefix.
    """
    limit: dict[str, Any] = {"timeout": timeout} if timeout else {}
    store, me, ranks = next(dist.rendezvous("env://", **limit))
    prefix = nonce = uuid.uuid4().hex
    if me:
        store.set(f"shardq/hello/{me}", nonce)
        prefix = store.get(f"shardq/reply/{nonce}").decode()
        store.add(prefix, 1)
    deadline = time.monotonic() + store.timeout.total_seconds()
    while me == 0 and store.add(prefix, 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all of the {ranks} ranks joined within {store.timeout}.")
        for other in range(1, ranks):
            store.set(f"shardq/reply/{store.get(f'shardq/hello/{other}').decode()}", prefix)
        time.sleep(0.05)
    return dist.PrefixStore(prefix, store)


def join(timeout: timedelta | None = None) -> torch.device:
    """Start the default process group and return this rank's device.

    GPUs use NCCL, with gloo beside it for CPU tensors. Outside torchrun the world has one rank.
    """
    backend, device = "gloo", torch.device("cpu")
    if torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        backend = "cpu:gloo,cuda:nccl"
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if gpu_is_shared():
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"shardq-rank-{os.environ['RANK']}"
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
            if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = _fresh_store(timeout) if "RANK" in os.environ else dist.HashStore()
    me, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    dist.init_process_group(backend, timeout=timeout, store=store, rank=me, world_size=ranks)
    return device


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if size() == 1 or dist.get_backend() == "fake":
        return [value] * size()
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Run a block without collectives; if it raises on any rank, raise on all of them."""
    try:
        yield
    except Exception as error:
        # Only builtin classes are sure to be rebuilt from a message on another rank.
        kind = next(c for c in type(error).__mro__ if c in _PORTABLE_ERRORS)
        gather((kind, str(error.args[0] if kind is KeyError and error.args else error)))
        raise
    for source, failure in enumerate(gather(None)):
        if failure is not None:
            kind, message = failure
            raise kind(f"{message} (on rank {source})")


def together_without_timeout(work: Callable[[], T]) -> T:
    """Like `together`, for work that may outlast a collective's timeout: the ranks keep meeting."""
    if size() == 1:
        return work()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        while not all(gather(not wait([job], timeout=1).not_done)):
            pass
    with together():
        return job.result()


_PORTABLE_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    PermissionError,
    OSError,
    ImportError,
    KeyError,
    TypeError,
    ValueError,
    NotImplementedError,
    RuntimeError,
    Exception,
)
