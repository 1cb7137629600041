"""Ending a job in which one rank hangs, with that rank's name.

A thread on each rank posts a pulse to the job's store, with the number of collectives that the
rank has entered. All ranks run the same collectives, so the one that the others wait for has
entered the fewest. A process that is frozen, or whose node is, stops posting. A rank that
samples replies enters none for a long time, and counts its tokens instead.
"""

from __future__ import annotations

import faulthandler
import itertools
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from shardq import _world
from shardq._compat.collective_count import collectives_entered
from shardq.finetune.console import say_error

# Patience is counted in looks, not seconds, so a job that was suspended whole wakes up unharmed.
LOOKS = 20
_REMEDY = "Add --resume to go on; if it was only slow, raise --hang-timeout"
_USUAL_COLLECTIVE_SECONDS = 1800
_LONGEST_WAIT_SECONDS = 1e8  # Three years. Timers overflow not far beyond.
_progress = 0


class Pulse(NamedTuple):
    beat: int | None  # None once the rank has finished.
    collectives: int | None
    place: str
    progress: int = 0


def note_progress() -> None:
    global _progress
    _progress += 1


class Judge:
    def __init__(self, ranks: int) -> None:
        self._last: Sequence[Pulse] = ()
        self._silent, self._late = [0] * ranks, [0] * ranks

    def look(self, pulses: Sequence[Pulse]) -> tuple[list[int], str]:
        """The ranks that hang, if any, and how."""
        counts = [pulse.collectives or 0 for pulse in pulses]
        most = max(counts)
        for rank, (last, now) in enumerate(zip(self._last, pulses, strict=False)):
            running = now.beat is not None
            silent = running and now.beat == last.beat
            still = (now.collectives, now.progress) == (last.collectives, last.progress)
            late = running and still and counts[rank] < most
            self._silent[rank] = self._silent[rank] + 1 if silent else 0
            self._late[rank] = self._late[rank] + 1 if late else 0
        self._last = pulses
        if frozen := [rank for rank, looks in enumerate(self._silent) if looks >= LOOKS]:
            return frozen, "gave no sign of life"
        late_ranks = [rank for rank, looks in enumerate(self._late) if looks >= LOOKS]
        # The others among them are themselves waiting, further on.
        fewest = min(counts)
        return [rank for rank in late_ranks if counts[rank] == fewest], "kept the others waiting"


def collective_timeout(seconds: float) -> timedelta:
    """The watch names the rank that hangs, so it has to speak before torch does."""
    seconds = min(seconds, _LONGEST_WAIT_SECONDS)
    return timedelta(seconds=max(_USUAL_COLLECTIVE_SECONDS, 2 * seconds))


@contextmanager
def for_hangs(seconds: float) -> Iterator[None]:
    if _world.size() == 1 or not seconds:
        yield
        return
    seconds = min(seconds, _LONGEST_WAIT_SECONDS)
    # A connection of its own, which no collective's set-up can block.
    store = dist.PrefixStore("watch", dist.group.WORLD.get_group_store().clone())  # type: ignore[union-attr]
    store.set_timeout(timedelta(seconds=seconds))
    place, done = f"process {os.getpid()} on {socket.gethostname()}", threading.Event()
    store.set(str(_world.rank()), json.dumps(Pulse(0, 0, place)))
    places = _world.gather(place)
    arguments = (store, _world.rank(), places, seconds, done)
    thread = threading.Thread(target=_watch, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeout=5)


def _watch(
    store: dist.Store, me: int, places: list[str], seconds: float, done: threading.Event
) -> None:
    judge, keys = Judge(len(places)), [str(rank) for rank in range(len(places))]
    for beat in itertools.count(1):
        finished, asked = done.wait(seconds / LOOKS), time.monotonic()
        try:
            pulse = Pulse(None if finished else beat, collectives_entered(), places[me], _progress)
            store.set(keys[me], json.dumps(pulse))
            if finished:
                return
            hung, how = judge.look([Pulse(*json.loads(text)) for text in store.multi_get(keys)])
        except dist.DistError:
            if time.monotonic() - asked < seconds:
                return  # The store ended with torchrun; the ranks see that, and save.
            hung, how = [0], "and the job's store on its node gave no sign of life"
        if hung:
            if me in hung:
                with suppress(OSError, ValueError):
                    faulthandler.dump_traceback(sys.stderr)  # Where it hangs.
            else:
                done.wait(min(seconds / LOOKS, 5))  # Lets a live one say where it hangs.
            names = ", ".join(f"rank {rank} ({places[rank]})" for rank in hung)
            say_error(f"{names} {how} for {seconds:g} seconds. {_REMEDY}")
            os._exit(1)
