"""The process that runs a user's reward functions. It is a script, so it does not import torch.

In a process of their own, functions can use signals for their own time limits, and one that hangs
or crashes leaves the rank able to save. Requests and answers are pickles on stdin and stdout.
"""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO


class Unfit(Exception):
    """Its text says all there is to say."""


def _load(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    module = _from_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        own = [
            n for n, f in vars(module).items() if getattr(f, "__module__", "") == module.__name__
        ]
        raise Unfit(f"is not a function; {source} defines {', '.join(own) or 'none'}")
    return function


def _from_file(path: Path) -> Any:
    path, name = path.resolve(), path.stem
    if not path.is_file():
        raise Unfit(f"cannot be imported: no such file: {path}")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    sys.path.insert(0, str(path.parent))  # It may import its neighbours.
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Call:
    """One function on some replies, with what it passes to TRL's two logging hooks."""

    def __init__(self, function: Any, keywords: dict[str, Any]) -> None:
        self._count = len(keywords["completions"])
        self._metrics: list[tuple[str, float]] = []
        self._extras: dict[str, list[Any]] = {}
        keywords = keywords | {"log_metric": self._log_metric, "log_extra": self._log_extra}
        signature = inspect.signature(function)
        # A table's header is read in lower case.
        found = ((n, n if n in keywords else n.lower()) for n in signature.parameters)
        taken = {name: keywords[key] for name, key in found if key in keywords}
        if any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
            taken = keywords | taken
        try:
            signature.bind(**taken)
        except TypeError as error:
            raise Unfit(
                f"cannot be called ({error}); the keywords are {', '.join(keywords)}. Rename the "
                "argument, or give it a column, as in --columns answer=NAME"
            ) from None
        self.returned = function(**taken)

    def _log_metric(self, name: str, value: Any) -> None:
        if math.isfinite(value):
            self._metrics.append((str(name), float(value)))

    def _log_extra(self, column: str, values: Any) -> None:
        def for_json(value: Any) -> Any:
            if isinstance(value, float) and math.isfinite(value):
                return float(value)
            return value if type(value) in (str, int, bool, type(None)) else str(value)

        self._extras[str(column)] = [*map(for_json, values)]

    def result(self) -> Any:
        found = self.returned.tolist() if hasattr(self.returned, "tolist") else self.returned
        if isinstance(found, str | bytes | dict) or not hasattr(found, "__iter__"):
            raise Unfit(f"returned {found!r:.60}; return a list, with a number for each reply")
        if len(found := list(found)) != self._count:
            raise Unfit(f"returned {len(found)} rewards for {self._count} replies; return one each")
        for value in found:
            if value is not None and not (hasattr(value, "__float__") and abs(value) < 1e38):
                raise Unfit(
                    f"returned {value!r:.60} for a reply; return a finite number, or None where "
                    "the function does not apply"
                )
        return [math.nan if v is None else float(v) for v in found], self._metrics, self._extras


def _failure(error: BaseException) -> str:
    if isinstance(error, Unfit):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.filename != __file__ and not f.filename.startswith("<frozen")]
    where = f" in {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return f"raised {type(error).__name__}{where}: {str(error)[:500]}"


def _serve(requests: queue.Queue[Any], answer: Callable[[int, Any], None]) -> None:
    """Each function gets one answer: its result, or a text that says why there is none."""
    loop, functions = asyncio.new_event_loop(), []

    def attempt(index: int, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except BaseException as error:  # noqa: BLE001 (a function may even call sys.exit)
            return answer(index, _failure(error))

    async def finish(index: int, call: _Call) -> None:
        try:
            call.returned = await call.returned
            answer(index, call.result())
        except BaseException as error:  # noqa: BLE001
            answer(index, _failure(error))

    sys.path[:], specs = requests.get()
    for index, spec in enumerate(specs):
        functions.append(attempt(index, lambda spec=spec: _load(spec)))  # type: ignore[misc]
        if functions[-1] is not None:
            answer(index, None)
    while True:
        (indices, keywords), waiting = requests.get(), []
        for index in indices:
            answer(index, ...)  # It starts.
            if (call := attempt(index, lambda: _Call(functions[index], keywords))) is None:  # noqa: B023
                continue
            if inspect.isawaitable(call.returned):
                waiting.append(loop.create_task(finish(index, call)))
            elif result := attempt(index, call.result):
                answer(index, result)
        if waiting:
            loop.run_until_complete(asyncio.wait(waiting))


def _listen(stream: BinaryIO, requests: queue.Queue[Any]) -> None:
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:  # The rank has gone, and so must a function that hangs, with what it started.
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def main() -> None:
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Functions may print.
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()

    def answer(index: int, result: Any) -> None:
        pickle.dump((index, result), outgoing)
        outgoing.flush()

    _serve(requests, answer)


if __name__ == "__main__":
    main()
