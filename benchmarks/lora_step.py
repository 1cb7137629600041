"""One LoRA training step of a Llama-3-8B-shaped model, in each weight format.

    python -m benchmarks.lora_step                      # rank 0 of 8, simulated
    torchrun --nproc-per-node 2 -m benchmarks.lora_step # real ranks and a cut-down model

Under torchrun on one GPU the ranks share it and talk over loopback, which makes a slow link.
"""

from __future__ import annotations

import gc
import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import LlamaConfig

from benchmarks import models, timing
from benchmarks.report import Report, default_device, parser
from benchmarks.weights import LIBRARIES
from shardq import _world

SEQUENCE = 2048


class Contender:
    def __init__(self, library: str, config: LlamaConfig, mesh: DeviceMesh) -> None:
        gc.collect()
        before = timing.allocated()
        self.model = models.lora_model(library, config, mesh)
        if dist.get_backend() == "fake":
            models.keep_gradients_local(self.model)
        self.optimizer = models.adamw(self.model)
        self.gathered = models.CountingAllGather(self.model)
        gc.collect()
        # AdamW's two moments appear at the first step.
        adapters = sum(p.to_local().nbytes for p in self.optimizer.param_groups[0]["params"])
        self.resident = timing.allocated() - before + 2 * adapters / timing.MIB

    def step(self, tokens: torch.Tensor) -> None:
        self.gathered.bytes = 0
        self.loss = models.train_step(self.model, self.optimizer, tokens)


def compare(
    report: Report, contenders: dict[str, Contender], tokens: torch.Tensor, steps: int
) -> None:
    calls, peaks = {}, {}
    for library, contender in contenders.items():
        with report.attempt(f"{library}, {tokens.numel()} tokens"):
            contender.step(tokens)
            calls[library] = lambda contender=contender: contender.step(tokens)
    # Otherwise each full collection would walk all four models.
    gc.collect()
    gc.freeze()
    times: dict[str, list[float]] = {library: [] for library in calls}
    for library, call in timing.turns(calls, steps):
        peaks[library] = timing.peak_memory(
            lambda call=call, log=times[library]: log.extend(timing.wall_times(call, 1))
        )
    for library in calls:
        contender, median, peak = contenders[library], timing.median(times[library]), peaks[library]
        loss = float(contender.loss)
        if not math.isfinite(loss):
            report.failures[f"{library}, {tokens.numel()} tokens"] = f"the loss is {loss}"
        row = {
            "library": library,
            "steps": steps,
            "step ms": median / 1e3,
            "fastest ms": min(times[library]) / 1e3,
            "spread %": timing.spread(times[library]),
            **timing.relative(times[library], times.get("bf16", [])),
            "resident MiB": None if peak is None else contender.resident,
            "peak MiB": None if peak is None else contender.resident + peak,
            "gathered MiB": contender.gathered.bytes / timing.MIB,
            "loss": loss,
        }
        report.add(f"{tokens.numel()} tokens a rank", row)


def main() -> None:
    real = "RANK" in os.environ
    cli = parser(__doc__)
    cli.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    cli.add_argument("--tokens", nargs="+", type=int, default=[256] if real else [8192, 2048])
    cli.add_argument("--shape", choices=models.SHAPES, default="llama-3-8b")
    cli.add_argument("--layers", type=int, default=3 if real else None)
    cli.add_argument("--steps", type=int, help="timed steps; default: more for short ones")
    args = cli.parse_args()

    changes = {"num_hidden_layers": args.layers} if args.layers else {}
    if real:
        device = _world.join(timedelta(seconds=90))
        mesh = init_device_mesh(device.type, (_world.size(),))
        # With a few layers, a full dense vocabulary would be most of the traffic.
        changes["vocab_size"] = 1024
        link = "sharing one GPU, over loopback" if _world.gpu_is_shared() else f"on {device.type}"
        world = f"{_world.size()} real ranks {link}"
    else:
        device = default_device()
        mesh = models.simulated_world(8, device)
        world = "Rank 0 of a simulated world of 8, in which an all-gather is a local copy"
    config = models.llama_config(args.shape, **changes)
    report = Report("lora_step_link" if real else "lora_step", args.out, device)
    report.notes.append(
        f"{world}. {args.shape} shapes with {config.num_hidden_layers} layers and a vocabulary of "
        f"{config.vocab_size}; bf16, LoRA rank 16 on all linears, activation checkpointing, eager. "
        "Medians, the libraries taking turns. bitsandbytes gets PEFT's layer for it, and keeps all "
        "its scales on every rank."
    )

    contenders = {}
    for library in args.libraries:
        with report.attempt(library):
            contenders[library] = Contender(library, config, mesh)
    for count in args.tokens:
        length = min(count, SEQUENCE)
        tokens = torch.randint(config.vocab_size, (count // length, length), device=device)
        with report.attempt(f"{count} tokens"):
            # Short steps are bound by the host, whose speed wanders.
            steps = args.steps or (3 if real else 40 if count <= SEQUENCE else 5)
            compare(report, contenders, tokens, steps)
    dist.destroy_process_group()
    report.finish()


if __name__ == "__main__":
    main()
