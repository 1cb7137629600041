"""Objects in processes of their own, so that libraries can warm up together and be timed apart."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import traceback
from typing import Any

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

    def __init__(self, maker: str, *arguments: Any, expandable: bool = True) -> None:
        for name in memory.ALLOCATOR_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(memory.EXPANDABLE if expandable else {})
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(maker, arguments, theirs), daemon=True)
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
