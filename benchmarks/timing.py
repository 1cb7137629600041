"""Clocks and memory gauges. Times are in microseconds and memory is in MiB."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

MIB = 2**20
Call = Callable[[], Any]


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def wall_times(call: Call, count: int) -> list[float]:
    """What a user waits for: each call, and a synchronize after it."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times = []
    wait()
    for _ in range(count):
        start = time.perf_counter()
        call()
        wait()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def turns(calls: dict[str, Call], rounds: int) -> Iterator[tuple[str, Call]]:
    """Each call once a round. The order varies, since a GPU runs faster after light work."""
    shuffler = random.Random(0)
    for _ in range(rounds):
        yield from shuffler.sample(list(calls.items()), len(calls))


def interleaved_wall_times(
    calls: dict[str, Call], rounds: int, count: int, warmup: int = 1
) -> dict[str, list[float]]:
    """Take turns, so that a drifting clock or a busy host costs every contender the same."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in turns(calls, rounds):
        times[name] += wall_times(call, warmup + count)[warmup:]
    return times


def copies_past_cache(nbytes: int) -> int:
    """How many copies of a weight must take turns for none to be read from the GPU's L2 cache."""
    if not torch.cuda.is_available():
        return 1
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return max(2, -(-2 * cache_bytes // nbytes))


def device_times(calls: Sequence[Call], replays: int = 5) -> list[float]:
    """Time a call without the host, by replaying a CUDA graph that cycles through `calls`."""
    if not torch.cuda.is_available():
        return []
    cycle = list(calls) * -(-8 // len(calls))
    stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
    with torch.cuda.graph(graph, stream=stream):
        for call in cycle:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    # Each replay is queued behind the last, so no interval includes a wait for the host.
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [marks[i].elapsed_time(marks[i + 1]) * 1e3 / len(cycle) for i in range(replays)]


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def allocated(when: str = "current") -> float:
    """What tensors asked for. `memory_allocated` adds up to 1 MiB of rounding to each."""
    if not torch.cuda.is_available():
        return 0.0
    return torch.cuda.memory_stats().get(f"requested_bytes.all.{when}", 0) / MIB


def peak_memory(call: Call) -> float | None:
    """The most GPU memory that a call holds beyond what was there before, its result included."""
    if not torch.cuda.is_available():
        call()
        return None
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = allocated()
    call()
    return allocated("peak") - before


def median(times: Sequence[float]) -> float | None:
    return statistics.median(times) if times else None


def spread(times: Sequence[float]) -> float | None:
    """The interquartile range, in percent of the median."""
    if len(times) < 2:
        return None
    low, middle, high = statistics.quantiles(times, method="inclusive")
    return 100 * (high - low) / middle


def relative(times: Sequence[float], baseline: Sequence[float]) -> dict[str, float]:
    """The geometric mean of the ratios within rounds, in which the host's drift cancels."""
    logs = [math.log(ours / theirs) for ours, theirs in zip(times, baseline, strict=False)]
    if len(logs) < 2:
        return {"time / bf16": math.exp(logs[0])} if logs else {}
    mean = math.exp(statistics.fmean(logs))
    error = mean * statistics.stdev(logs) / math.sqrt(len(logs))
    return {"time / bf16": mean, "standard error": error}
