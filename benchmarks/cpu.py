"""On the CPU in fp32: converting a SmolLM2-135M-shaped model, and a LoRA step beside dense."""

from __future__ import annotations

import copy
import threading
import time
from functools import partial
from typing import Any

import psutil
import torch
from peft import get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

import shardq
from benchmarks import models, timing
from benchmarks.report import Report, parser


def convert(model: nn.Module, search: bool) -> dict[str, Any]:
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            resident.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    shardq.quantize_(model, search=search)
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    packed = sum(p.packed.nbytes for p in model.parameters() if isinstance(p, shardq.NF4Tensor))
    return {
        "search": search,
        "seconds": seconds,
        "packed MiB": packed / timing.MIB,
        "peak growth MiB": (max(resident) - resident[0]) / timing.MIB,
    }


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", choices=models.SHAPES, default="smollm2-135m")
    cli.add_argument("--tokens", type=int, default=512)
    cli.add_argument("--steps", type=int, default=5, help="timed steps")
    args = cli.parse_args()

    torch.manual_seed(0)
    report = Report("cpu", args.out, torch.device("cpu"))
    report.notes.append(
        f"{args.shape} shapes with random weights. Peak growth is of the resident set: the packed "
        "weights and all temporaries. Both steps train LoRA rank 16 on all linears, taking turns."
    )
    config = models.llama_config(args.shape)
    dense = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    packed, unsearched = copy.deepcopy(dense), copy.deepcopy(dense)
    # Memory freed along the way would be reused, and hide the temporaries.
    held = [parameter.data for model in (packed, unsearched) for parameter in model.parameters()]
    report.add("quantize_", convert(packed, search=True))
    report.add("quantize_", convert(unsearched, search=False))
    del held

    tokens = torch.randint(config.vocab_size, (1, args.tokens))
    calls = {}
    for name, base in {"fp32": dense, "shardq": packed}.items():
        model = get_peft_model(base, models.lora_config()).train()
        calls[name] = partial(models.train_step, model, models.adamw(model), tokens)
        calls[name]()
    times: dict[str, list[float]] = {name: [] for name in calls}
    # Unlike the wall clock, processor time leaves out waits for other programs.
    busy: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in timing.turns(calls, args.steps):
        start = time.process_time()
        times[name] += timing.wall_times(call, 1)
        busy[name].append(time.process_time() - start)
    for name, samples in times.items():
        row = {
            "weights": name,
            "step ms": timing.median(samples) / 1e3,
            "spread %": timing.spread(samples),
            "time / fp32": timing.median(samples) / timing.median(times["fp32"]),
            "processor ms": timing.median(busy[name]) * 1e3,
            "processor time / fp32": timing.median(busy[name]) / timing.median(busy["fp32"]),
        }
        report.add(f"Training step, {args.tokens} tokens", row)
    report.finish()


if __name__ == "__main__":
    main()
