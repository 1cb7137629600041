"""What to tell a user who has run out of GPU memory: the flags that the plan says would fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from shardq import _world
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.memory import GIB
from shardq.finetune.setup.plan import Planner

# What the allocator reserves beyond what it hands out.
_SLACK = 1.1
_SHORTEST = 128


@contextmanager
def naming_remedies(options: Options, config: Any) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        opening = ". ".join(str(error).split(". ")[:3])
        raise MemoryError(f"{opening}.\n{remedies(options, config, _capacity())}") from error


def _capacity() -> float:
    if not torch.cuda.is_available():
        return float("inf")
    free, total = torch.cuda.mem_get_info()
    cap = total * torch.cuda.get_per_process_memory_fraction()
    return min(torch.cuda.memory_reserved() + free, cap)


def _changes(options: Options) -> Iterator[dict[str, Any]]:
    """Ever more frugal settings, each on top of those before. The last ones need a new run."""
    if options.activations == "keep":
        yield {"activations": "recompute"}
    size = options.micro_batch_size
    while size := size // 2:
        yield {"micro_batch_size": size}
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


def remedies(options: Options, config: Any, capacity: float) -> str:
    """The mildest two sets of flags that fit `capacity` bytes, in case the plan is too hopeful."""
    planner = Planner(config, options, _world.size())
    changed: dict[str, Any] = {}
    lines: list[str] = []
    for change in _changes(options):
        changed |= change
        peak = planner.under(replace(options, **changed)).plan().peak
        if peak * _SLACK <= capacity:
            flags = (
                f"--{k.replace('_', '-')} {'' if v is True else v}" for k, v in changed.items()
            )
            lines.append(f"\n  {' '.join(map(str.strip, flags))}  ({peak / GIB:.1f} GiB)")
        if len(lines) == 2:
            break
    if not lines:
        return "No flags make this fit. Use more GPUs; --plan GPUS predicts the memory of each."
    return f"These flags should fit a rank's {capacity / GIB:.1f} GiB:{''.join(lines)}"
