"""Turning a signal to any rank into an exception on all of them, at a safe moment."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

# A dropped connection sends SIGHUP, and schedulers warn with the last two. Windows has few of them.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_LAUNCHER_GONE = 1 << 10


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


@contextmanager
def deferred(parent: int) -> Iterator[Callable[[], None]]:
    """Yields a collective that raises `Stopped` once any rank has had a signal.

    `parent` is the process that started this rank.
    """
    received = [0]
    under_torchrun = dist.is_torchelastic_launched()

    def note(number: int, _: Any) -> None:
        received.append(number)
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def poll() -> None:
        # torchrun dies of SIGUSR1 without passing it on, and its ranks would train on unseen.
        orphaned = under_torchrun and os.getppid() != parent
        # On the CPU, so that the GPU's queue stays full.
        number = torch.tensor(received[-1] or orphaned * _LAUNCHER_GONE)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        if number:
            raise Stopped(int(number))

    with handling(note):
        yield poll
