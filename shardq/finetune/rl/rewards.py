"""Scoring replies with the functions of --reward, and saying on which record one fails."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from types import SimpleNamespace
from typing import IO, Any

from shardq import _world
from shardq.finetune.rl import answers, worker
from shardq.finetune.settings.kinds import SHIPPED_REWARD
from shardq.finetune.settings.options import Options

_POLL_SECONDS = 0.5
_TOO_SLOW = "gave no result within {:g} seconds; if it is only slow, raise --reward-timeout"


class RewardError(ValueError):
    """Raised on all ranks together, with the weights as the last step left them."""


class _Failed(Exception):
    def __init__(self, function: int, reason: str) -> None:
        self.function, self.reason = function, reason


@dataclass
class Answer:
    """A reply, with what there is to know of it."""

    place: str  # Of its record.
    fields: dict[str, Any]  # `Question.fields`.
    text: str
    tokens: list[int]
    rewards: list[float] = field(default_factory=list)  # By function. NaN if it does not apply.
    extras: dict[str, Any] = field(default_factory=dict)


def names_of(specs: Sequence[str]) -> list[str]:
    names = [spec.rpartition(":")[2] for spec in specs]
    return [f"{n} ({i + 1})" if n in names[:i] else n for i, n in enumerate(names)]


class Rewards:
    """This rank's worker. `columns` are those that any record has."""

    def __init__(self, options: Options, columns: Sequence[str]) -> None:
        self._specs, self._timeout = options.reward, options.reward_timeout or None
        self._columns = [name for name in columns if name not in ("prompt", "completion")]
        self.names = names_of(options.reward)
        self._process: Any = None
        self._closed = False

    def __enter__(self) -> Rewards:
        """Imports the functions. A collective."""
        try:
            _world.together_without_timeout(self._import)
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._closed = True
        self._kill()

    def score_(
        self, replies: list[Answer], state: dict[str, Any], poll: Callable[[], None]
    ) -> list[tuple[str, float]]:
        """Give this rank's `replies` their rewards, and return what was logged. A collective."""
        job: Future[Any] = Future()

        def work() -> None:
            try:
                job.set_result(self._score_(replies, state) if replies else [])
            except Exception as error:  # noqa: BLE001 (it is raised again, on every rank)
                job.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        # The ranks keep meeting, so a signal is heard, and a slow function is no hang.
        while True:
            done = not wait([job], _POLL_SECONDS).not_done
            poll()
            states = _world.gather((done, done and job.exception() and str(job.exception())))
            if failure := next((failure for _, failure in states if failure), None):
                raise RewardError(failure)
            if all(done for done, _ in states):
                return job.result()

    def _score_(self, replies: list[Answer], state: dict[str, Any]) -> list[tuple[str, float]]:
        try:
            results = self._call(range(len(self._specs)), replies, state)
        except _Failed as failed:
            raise RewardError(self._blame(failed, replies, state)) from None
        for index, reply in enumerate(replies):
            reply.rewards = [rewards[index] for rewards, _, _ in results]
            extras = (item for _, _, columns in results for item in columns.items())
            reply.extras = {name: values[index] for name, values in extras if index < len(values)}
        return [metric for _, metrics, _ in results for metric in metrics]

    def _blame(self, failed: _Failed, replies: list[Answer], state: dict[str, Any]) -> str:
        """A function takes many records at once, so it is tried again on each alone."""
        groups = [list(group) for _, group in groupby(replies, lambda reply: reply.place)]
        where = groups[0][0].place
        if len(groups) > 1:
            where = f"{len(groups)} records together, though on none alone (first: {where})"
            for group in groups:
                try:
                    self._call([failed.function], group, state)
                except _Failed as again:
                    failed, where = again, group[0].place
                    break
        return f"{where}: --reward {self._specs[failed.function]} {failed.reason}"

    def _call(self, functions: Sequence[int], replies: list[Answer], state: Any) -> list[Any]:
        def completion(reply: Answer) -> Any:
            is_chat = isinstance(reply.fields["prompt"], list)
            return [{"role": "assistant", "content": reply.text}] if is_chat else reply.text

        keywords = {name: [r.fields.get(name) for r in replies] for name in self._columns} | {
            "prompts": [reply.fields["prompt"] for reply in replies],
            "completions": [*map(completion, replies)],
            "completion_ids": [reply.tokens for reply in replies],
            "trainer_state": SimpleNamespace(**state),
        }
        if self._process is None:
            self._import()
        return self._ask((list(functions), keywords), functions)

    def _import(self) -> None:
        if self._closed:
            raise RewardError("the job has ended")
        # In a session of its own, so that Ctrl-C is the rank's to handle.
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-u", worker.__file__]
        self._process = subprocess.Popen(command, start_new_session=True, **pipes)
        self._answers: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=_read, args=(self._process, self._answers), daemon=True).start()
        specs = [f"{answers.__file__}:{s}" if s == SHIPPED_REWARD else s for s in self._specs]
        try:
            self._ask(([os.getcwd(), *sys.path], specs), range(len(specs)))
        except _Failed as failed:
            raise RewardError(f"--reward {self._specs[failed.function]} {failed.reason}") from None

    def _ask(self, request: Any, functions: Sequence[int]) -> list[Any]:
        process, results = self._process, dict[int, Any]()
        running, deadline = -1, self._timeout and time.monotonic() + self._timeout
        with suppress(OSError):  # If the worker has died, `_read` says so.
            pickle.dump(request, process.stdin)
            process.stdin.flush()
        while waiting := [function for function in functions if function not in results]:
            suspect = running if running in waiting else waiting[0]
            try:
                left = deadline and max(deadline - time.monotonic(), 0)
                function, result = self._answers.get(timeout=left)
            except queue.Empty:
                function, result = None, _TOO_SLOW.format(self._timeout)
            if isinstance(result, str):
                self._kill()
                raise _Failed(suspect if function is None else function, result)
            if result is ...:
                running = function
            else:
                results[function] = result
        return [results[function] for function in functions]

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError, AttributeError):  # With all that it started, where that works.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()


def _read(process: Any, into: queue.Queue[Any]) -> None:
    stream: IO[bytes] = process.stdout
    with stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            into.put(pickle.load(stream))
    into.put((None, f"ended its process, with the status {process.wait()}"))
