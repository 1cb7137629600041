"""What to tell a user who is short of memory: the flags that the plan says would fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from shardq import _world
from shardq.finetune.settings.kinds import flag
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.data import Data
from shardq.finetune.setup.memory import GIB, free_on_host
from shardq.finetune.setup.plan import Planner

# What the allocator reserves beyond what it hands out.
_SLACK = 1.1
_SHORTEST = 128
# From so many tokens, a sequence is worth splitting over ranks.
_LONG = 8192
_MOST_RANKS = 64


def _host_room() -> float:
    """For each of this node's ranks."""
    return free_on_host() / _world.local_size()


def check_host(options: Options, config: Any, data: Data) -> None:
    """The kernel would end a rank that offloads too much, without a word. A collective."""
    if options.activations != "offload" and not options.cpu_offload:
        return
    if not options.generations:
        rows = options.sequence_tokens // options.seq_len  # The longest counts all of them.
        options = replace(options, seq_len=min(options.seq_len, math.ceil(data.longest() / rows)))
    planner = Planner(config, options, _world.size())
    weights = planner.under(replace(options, activations="recompute")).plan().host
    # A rank with no sequence in the step offloads no activations.
    busy = min(options.step_sequences * options.context_parallel / _world.local_size(), 1)
    needed = max(_world.gather(weights + (planner.plan().host - weights) * busy))
    if needed > (room := min(_world.gather(_host_room()))):
        remedy = "Leave out --cpu-offload"
        if options.activations == "offload":
            remedy = "Lower --micro-batch-size or --seq-len, pass --activations recompute"
            remedy += f", raise --context-parallel from {options.context_parallel}" * (
                options.context_parallel < _world.size()
            )
        raise MemoryError(
            f"offloading needs {needed / GIB:.2f} GiB of the host's memory for each rank, and "
            f"{room / GIB:.2f} GiB is free for each. {remedy}, or use more nodes; --plan shows "
            "what each choice needs"
        )


@contextmanager
def naming_remedies(options: Options, config: Any) -> Iterator[None]:
    host = _host_room()  # Before the run has pinned any.
    try:
        yield
    except torch.OutOfMemoryError as error:
        opening = ". ".join(str(error).split(". ")[:3])
        raise MemoryError(f"{opening}.\n{remedies(options, config, _capacity(), host)}") from error


def _capacity() -> float:
    if not torch.cuda.is_available():
        return float("inf")
    free, total = torch.cuda.mem_get_info()
    cap = total * torch.cuda.get_per_process_memory_fraction()
    return min(torch.cuda.memory_reserved() + free, cap)


def _changes(options: Options, splits: bool) -> Iterator[dict[str, Any]]:
    """Ever more frugal settings, each on top of those before. The last ones need a new run."""
    if options.activations == "keep":
        yield {"activations": "recompute"}
    size = options.micro_batch_size
    while size := size // 2:
        yield {"micro_batch_size": size}
    experts = options.expert_parallel
    for degree in range(options.context_parallel + 1, _world.size() + 1) if splits else ():
        if _world.size() % degree == 0 and not (degree % experts and experts % degree):
            yield {"context_parallel": degree}
    if options.activations != "offload":
        yield {"activations": "offload"}
    if options.shard_size < _world.size():
        yield {"shard_size": _world.size()}
    if not options.cpu_offload:
        yield {"cpu_offload": True}
    if options.dtype == "fp32":
        yield {"dtype": "bf16"}
    length = options.seq_len
    while (length := length // 2) >= _SHORTEST + options.max_new_tokens * bool(options.generations):
        yield {"seq_len": length}


def remedies(options: Options, config: Any, capacity: float, host: float = math.inf) -> str:
    """The mildest two sets of flags that fit `capacity` bytes, in case the plan is too hopeful."""
    planner = Planner(config, options, _world.size())
    changed: dict[str, Any] = {}
    lines: list[str] = []
    splits = planner.can_split and options.sequence_tokens >= _LONG
    for change in _changes(options, splits):
        changed |= change
        plan = planner.under(replace(options, **changed)).plan()
        if plan.peak * _SLACK <= capacity and plan.host <= host:
            lines.append(_line(changed, plan.peak))
        if len(lines) == 2:
            break
    text = f"These flags should fit a rank's {capacity / GIB:.1f} GiB:{''.join(lines)}"
    if not lines:
        text = "No flags make this fit. Use more GPUs; --plan GPUS predicts the memory of each."
    if splits and ("--context-parallel" not in text or "--seq-len" in lines[0]):
        text += _on_more_ranks(planner, options, capacity)
    return text


def _line(changed: dict[str, Any], peak: int) -> str:
    flags = (flag(name) + f" {value}" * (value is not True) for name, value in changed.items())
    return f"\n  {' '.join(flags)}  ({peak / GIB:.1f} GiB)"


def _on_more_ranks(planner: Planner, options: Options, capacity: float) -> str:
    """The fewest that hold a whole sequence with nothing on the host."""
    ranks = _world.size()
    while (ranks := 2 * ranks) <= _MOST_RANKS:
        changed: dict[str, Any] = {"activations": "recompute", "micro_batch_size": 1}
        changed = {
            name: value for name, value in changed.items() if getattr(options, name) != value
        }
        changed["context_parallel"] = ranks
        peak = planner.under(replace(options, shard_size=ranks, **changed), ranks).plan().peak
        if peak * _SLACK <= capacity:
            return f"\nOn {ranks} such GPUs, these should:{_line(changed, peak)}"
    return ""
