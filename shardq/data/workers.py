"""Mapping a function over a stream, in order, on all the cores that this process may use."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_WORKERS = 32  # One process reads for all, and cannot feed more.
_FIRST_ITEMS = 2  # Small data is done before workers could start.

_function: Callable[[Any], Any]  # In a worker.


def count_workers() -> int:
    # Workers are forked, to share the tokenizer and the imports; only Linux does that safely.
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1


def map_in_order(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, and like it holds only a few items at a time."""
    items, count = iter(items), count_workers()
    yield from map(function, islice(items, _FIRST_ITEMS) if count > 1 else items)
    if count == 1:
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise MemoryError(
            "a process that was tokenizing the data was killed, most likely for lack of memory; "
            "free some, or allow the command fewer cores with taskset"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work forever, and keep the cache locked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
