"""Objects in processes of their own, so that libraries can warm up together and be timed apart."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import socket
import traceback
from typing import Any
from unittest import mock

from benchmarks.report import Report
from shardq.finetune.setup import memory


def _serve(maker: str, arguments: tuple[Any, ...], pipe: Any) -> None:
    subject = None
    while True:
        try:
            method, values = pipe.recv()
        except EOFError:  # The parent has finished.
            return
        try:
            subject = subject or pkgutil.resolve_name(maker)(*arguments)
            pipe.send(getattr(subject, method)(*values))
        except Exception as error:  # noqa: BLE001 (raised again in the parent)
            traceback.print_exc()
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Worker:
    """`maker(*arguments)` in a new process. `maker` is "module:name", imported only there."""

    def __init__(
        self, maker: str, *arguments: Any, expandable: bool = True, **variables: str
    ) -> None:
        for name in memory.ALLOCATOR_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(memory.EXPANDABLE if expandable else {})
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(maker, arguments, theirs), daemon=True)
        with mock.patch.dict(os.environ, variables):  # The child's imports read some of them.
            self._process.start()
        theirs.close()

    def ask(self, method: str, *values: Any) -> Worker:
        self._pipe.send((method, values))
        return self

    def answer(self, timeout: float) -> Any:
        if not self._pipe.poll(max(timeout, 0)):
            self.stop()
            raise TimeoutError("no result in time; raise --timeout")
        message = self._pipe.recv()
        if isinstance(message, Exception):
            raise message
        return message

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def answered(workers: dict[str, Worker], report: Report, timeout: float) -> dict[str, Worker]:
    """Wait until all have done what they were asked. Those that fail are reported and left out."""
    well = {}
    for name, worker in workers.items():
        with report.attempt(name):
            worker.answer(timeout)
            well[name] = worker
    return well


class Ranks:
    """Two workers that form a job. NCCL lets them share one card if it takes them for two hosts."""

    def __init__(self, maker: str, *arguments: Any, **variables: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        variables |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        self._workers = [
            Worker(maker, *arguments, expandable=True, RANK=n, NCCL_HOSTID=f"rank-{n}", **variables)
            for n in "01"
        ]

    def ask(self, method: str, *values: Any) -> Ranks:
        for worker in self._workers:
            worker.ask(method, *values)
        return self

    def answer(self, timeout: float) -> Any:
        """The first rank's."""
        first, _ = (worker.answer(timeout) for worker in self._workers)
        return first

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
