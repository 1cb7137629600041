"""The fine-tuning command's step: speed beside bitsandbytes, and peak memory beside `--plan`.

    python -m benchmarks.finetune          # needs a GPU of 48 GB or more
    python -m benchmarks.finetune --tiny   # a smoke test, on any device

Each case is rank 0 of a simulated world, with random weights, in a process of its own. Cases that
fit on the card together warm up together; they are timed one at a time.
"""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks import models
from benchmarks.report import Report, default_device, parser, ratio
from shardq import NF4Tensor, to_nf4
from shardq.data.batches import Row
from shardq.finetune import memory
from shardq.finetune.memory import GIB
from shardq.finetune.model import Model, build_options
from shardq.finetune.options import Options, fit_hardware, parse
from shardq.finetune.plan import Planner
from shardq.finetune.step import Stepper
from shardq.hf.build import build

SHAPES = {
    "Llama-3-8B": {},
    "Llama-2-70B": {"vocab_size": 32000},
    "Llama-3.1-405B": {
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_hidden_layers": 126,
        "num_attention_heads": 128,
    },
}
BASELINE = "bitsandbytes"


@dataclass
class Case:
    shape: str
    ranks: int
    rows: int  # Of 2048 tokens, on each rank.
    flags: str = ""
    samples: int = 1  # In each row.
    timed: bool = False
    tiny: bool = False

    def config(self) -> Any:
        if self.tiny:
            return models.llama_config("tiny")
        nearest = "llama-3-8b" if self.shape == "Llama-3-8B" else "llama-3-70b"
        return models.llama_config(nearest, **SHAPES[self.shape])

    def options(self) -> Options:
        sizes = f"--batch-size {self.rows * self.ranks} --micro-batch-size {self.rows}"
        length = f"--seq-len {32 if self.tiny else 2048} --lr 1e-5"
        options = parse(f"{sizes} {length} {self.flags}".split())
        options = fit_hardware(options, self.ranks, gpu=True)
        return options


CASES = {
    BASELINE: Case("Llama-3-8B", 8, 4, timed=True),
    "eager": Case("Llama-3-8B", 8, 4, timed=True),
    "compiled": Case("Llama-3-8B", 8, 4, "--compile", timed=True),
    "compiled-packed": Case("Llama-3-8B", 8, 4, "--compile", samples=4, timed=True),
    "compiled-offload": Case("Llama-3-8B", 8, 4, "--compile --activations offload", timed=True),
    "405b": Case("Llama-3.1-405B", 8, 2, "--activations offload"),
    "70b": Case("Llama-2-70B", 2, 1, "--activations offload"),
}


@torch.no_grad()
def fill_randomly(module: Any, device: torch.device) -> None:
    """Packed weights repeat a few quantized rows; quantizing all of them would take minutes."""
    module.to_empty(device=device)
    for name, parameter in module.named_parameters():
        shard = parameter.to_local()
        if isinstance(shard, NF4Tensor):
            tile = to_nf4(0.02 * torch.randn(64, shard.shape[1], device=device)).packed
            shard.packed.copy_(tile[torch.arange(len(shard.packed), device=device) % len(tile)])
        elif "norm" in name:
            shard.fill_(1)
        else:
            shard.normal_(std=0.002 if "lora_B" in name else 0.02)
    body = module.get_base_model().model
    body.rotary_emb = type(body.rotary_emb)(body.config).to(device)


def simulated_stepper(case: Case) -> Stepper:
    """What the command builds, from a config instead of a checkpoint."""
    device, config, options = default_device(), case.config(), case.options()
    models.simulated_world(case.ranks, device)
    keywords = build_options(options, config, device)
    module = build(config, **keywords)
    fill_randomly(module, device)
    models.keep_gradients_local(module)
    return Stepper(Model(module, keywords["prepare_block"], options, device), options)


def random_row(lengths: Any, vocabulary: int, random: np.random.Generator) -> Row:
    return [(random.integers(vocabulary, size=n), np.ones(n, bool)) for n in lengths]


def reserved_by_stream() -> dict[str, float]:
    """GiB reserved now. Each stream has its own pool, so their peaks add up."""
    sizes = {"main stream GiB": 0.0, "other streams GiB": 0.0}
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_available() else ():
        main = segment["stream"] == torch.cuda.default_stream().cuda_stream
        sizes["main stream GiB" if main else "other streams GiB"] += segment["total_size"] / GIB
    return sizes


def _our_step(case: Case, facts: dict[str, Any]) -> Callable[[], float]:
    stepper, options, random = simulated_stepper(case), case.options(), np.random.default_rng(0)
    facts["attention"] = stepper.model.attention
    if torch.cuda.is_available():
        facts["expandable"] = memory.segments_expand()
        _watch_phases(stepper.model.module, facts.setdefault("phases", {}))
    rows = []
    for _ in range(options.batch_size):
        cuts = 2 * random.choice(np.arange(1, options.seq_len // 2), case.samples - 1, False)
        lengths = np.diff([0, *sorted(cuts), options.seq_len])
        rows.append(random_row(lengths, case.config().vocab_size, random))
    # The fake group's all-reduce adds nothing, which leaves this rank's share of the loss.
    return lambda: stepper.train(rows, options.lr)[0] * case.ranks


def _watch_phases(module: Any, phases: dict[str, float]) -> None:
    """Note the memory in use, and the peak so far, as a step passes each landmark."""

    def note(name: str) -> None:
        phases[f"{name}: now"] = torch.cuda.memory_allocated() / GIB
        phases[f"{name}: peak"] = torch.cuda.max_memory_allocated() / GIB

    head = module.get_output_embeddings()
    module.register_forward_pre_hook(lambda *_: note("start"), prepend=True)
    head.register_forward_pre_hook(lambda *_: note("after the blocks"), prepend=True)
    head.register_forward_pre_hook(lambda *_: note("head gathered"))
    head.register_forward_hook(lambda *_: note("after the loss"))


def _stock_step(case: Case, facts: dict[str, Any]) -> Callable[[], float]:
    device, config = default_device(), case.config()
    model = models.lora_model(BASELINE, config, models.simulated_world(case.ranks, device))
    models.keep_gradients_local(model)
    optimizer = models.adamw(model)
    tokens = torch.randint(config.vocab_size, (case.rows, case.options().seq_len), device=device)
    facts["attention"] = model.config._attn_implementation
    return lambda: models.train_step(model, optimizer, tokens).item()


def _work(name: str, case: Case, steps: int, pipe: Any) -> None:
    """Send the memory facts, then wait for a turn and send the step times."""
    try:
        facts: dict[str, Any] = {}
        began = time.perf_counter()
        step = (_stock_step if name == BASELINE else _our_step)(case, facts)
        step()  # Compiles, and creates the optimizer's state.
        facts["first step s"] = time.perf_counter() - began
        memory.peaks(default_device())
        facts["loss"] = step()
        facts |= memory.peaks(default_device()) | reserved_by_stream()
        if not math.isfinite(facts["loss"]):
            raise FloatingPointError(f"the loss is {facts['loss']}; measured {facts}")
        pipe.send(facts)
        if case.timed:
            gc.collect()
            pipe.recv()
            times = []
            for _ in range(1 + steps):  # The first wakes the GPU up.
                began = time.perf_counter()
                step()
                times.append(1e3 * (time.perf_counter() - began))
            pipe.send(times[1:])
    except Exception as error:  # noqa: BLE001 (reported by the parent)
        traceback.print_exc()
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


def start(target: Callable[..., None], *arguments: Any, expand: bool) -> tuple[Any, Any]:
    """Run `target(*arguments, pipe)` in a new process, with or without expandable segments."""
    for name in memory.ALLOCATOR_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(memory.EXPANDABLE if expand else {})
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def receive(pipe: Any, deadline: float) -> Any:
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        raise TimeoutError("no result in time; raise --timeout")
    message = pipe.recv()
    if isinstance(message, Exception):
        raise message
    return message


def _waves(needs: dict[str, float], room: float) -> list[list[str]]:
    waves: list[list[str]] = [[]]
    for name, need in needs.items():
        if waves[-1] and need + sum(needs[other] for other in waves[-1]) > room:
            waves.append([])
        waves[-1].append(name)
    return waves


def _tabulate(report: Report, name: str, case: Case, facts: dict[str, Any], plan: Any) -> None:
    allocated, reserved = facts.get("allocated_gib"), facts.get("reserved_gib")
    planned = None if name == BASELINE else plan.peak / GIB
    row = {
        "case": name,
        "shape": f"{case.shape}, {case.ranks} ranks, {case.rows} x {case.options().seq_len}",
        "allocated GiB": allocated,
        "allocated GB": ratio(allocated, 1e9 / GIB),
        "reserved GiB": reserved,
        "planned GiB": planned,
        "planned / allocated": ratio(planned, allocated),
    }
    others = ("other streams GiB", "attention", "expandable", "loss", "first step s")
    report.add("Peak memory", row | {key: facts.get(key) for key in others})
    if name != BASELINE:
        moments = {key: sum(parts.values()) for key, parts in plan.moments.items()}
        parts = {key: size / GIB for key, size in (plan.parts | moments).items()}
        report.add(
            "Planned GiB: the peak's parts, then each moment's extra", {"case": name, **parts}
        )
    if "phases" in facts:
        report.add("Measured GiB through a step", {"case": name, **facts["phases"]})


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cli.add_argument("--steps", type=int, default=4, help="timed steps")
    cli.add_argument("--timeout", type=float, default=600, help="seconds for a group to warm up")
    cli.add_argument("--tiny", action="store_true", help="shrink every model and row")
    args = cli.parse_args()
    cases = {name: Case(**vars(CASES[name]) | {"tiny": args.tiny}) for name in args.cases}
    report = Report("finetune", args.out)
    report.notes.append(
        "Rank 0 of a simulated world, in which an all-gather is a local copy. bf16, LoRA rank 16 "
        "on all linears, activation checkpointing, every token a target. bitsandbytes runs under "
        "stock transformers, PEFT and FSDP2, eager. A row is one sample, or four in the packed "
        f"case, whose attention is therefore cheaper. Median of {args.steps} steps."
    )
    plans = {name: Planner(c.config(), c.options(), c.ranks).plan() for name, c in cases.items()}
    needs = {n: (22 * GIB if n == BASELINE else 1.1 * p.peak) + 1.5 * GIB for n, p in plans.items()}
    room = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0

    stock: dict[str, Any] = {}
    for wave in _waves(needs, room):
        workers = {
            name: start(_work, name, cases[name], args.steps, expand=name != BASELINE)
            for name in wave
        }
        deadline, ready = time.monotonic() + args.timeout, {}
        for name, (process, pipe) in workers.items():
            with report.attempt(name):
                facts = receive(pipe, deadline)
                _tabulate(report, name, cases[name], facts, plans[name])
                if cases[name].timed:
                    ready[name] = facts
            if name not in ready:
                process.kill()
                process.join()
        for name, facts in ready.items():
            process, pipe = workers[name]
            with report.attempt(name):
                pipe.send(None)
                times = receive(pipe, time.monotonic() + args.timeout)
                median, peak = statistics.median(times), facts.get("allocated_gib")
                if name == BASELINE:
                    stock = {"median": median, "peak": peak}
                row = {
                    "case": name,
                    "step ms": median,
                    "fastest ms": min(times),
                    "slowest ms": max(times),
                    "tokens/s": 1e3 * cases[name].rows * cases[name].options().seq_len / median,
                    "speed / bitsandbytes": ratio(stock.get("median"), median),
                    "memory / bitsandbytes": ratio(peak, stock.get("peak")),
                }
                report.add("Speed", row)
            process.kill()
            process.join()
    report.finish()


if __name__ == "__main__":
    main()
