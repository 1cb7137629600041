"""Turning a signal to any rank into an exception on all of them, at a safe moment."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from shardq import _world

# A dropped connection sends SIGHUP, and schedulers warn with the last two. Windows has few of them.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_LAUNCHER_GONE = 1 << 10
_KEY, _ASKING_SECONDS = "shardq/stop", 1.0


class Stopped(Exception):
    def __init__(self, number: int) -> None:
        gone = number == _LAUNCHER_GONE
        super().__init__("the end of torchrun" if gone else signal.Signals(number).name)
        self.status = 1 if gone else 128 + number


def signals() -> list[signal.Signals]:
    """Those that stop a run. Under `nohup`, SIGHUP does not."""
    found = [signal.Signals[name] for name in _NAMES if hasattr(signal, name)]
    return [s for s in found if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]


@contextmanager
def handling(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in signals()}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Signals:
    """Those that the job has had. `parent` is the process that started this rank."""

    def __init__(self, parent: int) -> None:
        self._parent = parent if dist.is_torchelastic_launched() else None
        self._received, self._asked = 0, time.monotonic()

    def note(self, number: int, _: Any) -> None:
        self._received = number
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _own(self) -> int:
        # torchrun dies of SIGUSR1 without passing it on, and its ranks would train on unseen.
        return self._received or (self._parent not in (None, os.getppid())) * _LAUNCHER_GONE

    def poll(self) -> None:
        """A collective that raises `Stopped` once any rank has had a signal."""
        number = torch.tensor(self._own())  # On the CPU, so that the GPU's queue stays full.
        dist.all_reduce(number, dist.ReduceOp.MAX)
        if number:
            raise Stopped(int(number))

    def is_near(self) -> bool:
        """Whether `poll` will raise. Ranks sample at their own pace, so this asks the store."""
        if _world.size() > 1 and time.monotonic() > self._asked + _ASKING_SECONDS:
            self._asked = time.monotonic()
            with suppress(dist.DistError):  # The store has ended with torchrun.
                if _store().check([_KEY]):
                    self._received = int(_store().get(_KEY))
        return bool(self._own())


def _store() -> dist.Store:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


@contextmanager
def _posting_signals() -> Iterator[None]:
    """From a thread, since no handler runs while this rank waits for those that still sample."""
    wanted, (reader, writer) = signals(), socket.socketpair()

    def post() -> None:
        with reader, suppress(dist.DistError):
            while number := reader.recv(1):
                if number[0] in wanted:
                    _store().set(_KEY, str(number[0]))

    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=post, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()


@contextmanager
def deferred(parent: int) -> Iterator[Signals]:
    received = Signals(parent)
    with handling(received.note), _posting_signals() if _world.size() > 1 else nullcontext():
        yield received
