"""Joining a torchrun job, and making its ranks succeed or fail together."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
# Gives every rank's text, in rank order, before there is a process group: `exchange(topic, text)`.
Exchange = Callable[[str, str], list[str]]

_POSING_HOST = "shardq-rank-"
_SIOCGIFADDR = 0x8915  # Linux's request for the IPv4 address of an interface


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_size() -> int:
    """The ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gpu_is_shared() -> bool:
    """Whether `join` found two ranks on one GPU."""
    return os.environ.get("NCCL_HOSTID", "").startswith(_POSING_HOST)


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


def _own_address_towards(host: str) -> str:
    """The address that packets to `host` leave from; empty for loopback, or without a route."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # A datagram socket sends nothing for this.
                address = probe.getsockname()[0]
                return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _interface_with(address: str) -> str | None:
    import fcntl  # Windows lacks it.

    wanted = ipaddress.ip_address(address).packed
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if reply[20:24] == wanted:
                    return name
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            if line.startswith(f"{wanted.hex()} "):
                return line.split()[-1]
    return None


def _make_gloo_reachable(exchange: Exchange) -> None:
    """gloo listens on the address of the host's name, which Debian and Ubuntu make 127.0.1.1.

    Such a host is given the interface that leads to the other nodes instead.
    """
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    elsewhere = next(filter(None, exchange("address", address)), None)
    problem, host = "", socket.gethostname()
    if elsewhere and not os.environ.get("GLOO_SOCKET_IFNAME") and not _own_address_towards(host):
        # The first node may find itself on loopback, so it asks for the way to another one.
        address = address or _own_address_towards(elsewhere)
        if interface := address and _interface_with(address):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        else:
            problem = (
                f"Other nodes cannot reach {host} at the address of its name. Set "
                f"GLOO_SOCKET_IFNAME there to the network interface that leads to {elsewhere}."
            )
    if problem := next(filter(None, exchange("problem", problem)), ""):
        raise OSError(problem)


def _let_ranks_share_gpus(exchange: Exchange, device: torch.device, one_node: bool) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts.

    Counting GPUs would not tell: a launcher may show each rank only its own.
    """
    card = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    cards = exchange("card", card)
    if len(set(cards)) < len(cards):
        os.environ["NCCL_HOSTID"] = _POSING_HOST + os.environ["RANK"]
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if one_node:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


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
    store = _fresh_store(timeout) if "RANK" in os.environ else dist.HashStore()
    me, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

    def exchange(topic: str, text: str) -> list[str]:
        store.set(f"{topic}/{me}", text)
        return [text.decode() for text in store.multi_get([f"{topic}/{r}" for r in range(ranks)])]

    if ranks > 1:
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
        if not one_node and sys.platform == "linux":
            _make_gloo_reachable(exchange)
        if device.type == "cuda":
            _let_ranks_share_gpus(exchange, device, one_node)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=me, world_size=ranks)
    return device


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if size() == 1 or dist.get_backend() == "fake":
        return [value] * size()
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def gather_over(groups: Iterable[Any], value: T) -> list[T]:
    """`value` from each rank of a mesh with these groups, which need not be the whole world."""
    values = [value]
    for group in groups:
        if dist.get_backend(group) != "fake":
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, values, group=group)
            values = list(chain.from_iterable(parts))
    return values


@contextmanager
def together(groups: Iterable[Any] | None = None) -> Iterator[None]:
    """Run a block without collectives; if it raises on any rank, raise on all of them.

    With `groups`, only their ranks take part.
    """

    def share(failure: Any) -> list[Any]:
        return gather(failure) if groups is None else gather_over(groups, failure)

    try:
        yield
    except Exception as error:
        # Only builtin classes are sure to be rebuilt from a message on another rank.
        kind = next(c for c in type(error).__mro__ if c in _PORTABLE_ERRORS)
        share((kind, str(error.args[0] if kind is KeyError and error.args else error), rank()))
        raise
    for kind, message, source in filter(None, share(None)):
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
    IndexError,
    MemoryError,
    FloatingPointError,
    TypeError,
    ValueError,
    NotImplementedError,
    RuntimeError,
    Exception,
)
