"""shardq as rank 0 of a simulated world, with random weights: the command's step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import shardq
from benchmarks import models
from benchmarks.contenders import Contender, Load
from benchmarks.report import default_device
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings.options import Options, fit_hardware, parse
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.parallelism import build_options
from shardq.format import RowFormat
from shardq.hf.load.build import build
from shardq.kernels import ops
from shardq.kernels.reference import pack_rows
from shardq.parallel import shards


def options_for(load: Load, ranks: int, flags: str = "") -> Options:
    sizes = f"--batch-size {load.sequences * ranks} --micro-batch-size {load.sequences}"
    modes = f"--seq-len {load.length} --activations {load.activations} --lr 1e-5"
    modes += f" --compute {load.compute}" if load.compute else ""
    modes += {None: "", True: " --compile", False: " --no-compile"}[load.compile]
    return fit_hardware(parse(f"{sizes} {modes} {flags}".split()), ranks, gpu=True)


def _random_rows(fmt: RowFormat, device: torch.device, count: int = 509) -> torch.Tensor:
    if fmt.table == "nf4":
        return ops.quantize(0.02 * torch.randn(count, fmt.columns, device=device), fmt)
    codes = torch.randint(16, (count, fmt.columns), dtype=torch.uint8, device=device)
    scales = torch.full((count, fmt.columns // fmt.block_size), 2.0**-7, device=device)
    return pack_rows(codes, scales, fmt)


@torch.no_grad()
def fill_randomly(module: Any, device: torch.device) -> Any:
    """Packed weights repeat a few quantized rows; quantizing all of them would take minutes."""
    module.to_empty(device=device)
    for name, parameter in module.named_parameters():
        shard = shards.local(parameter)
        if isinstance(shard, shardq.NF4Tensor):
            tile = _random_rows(shard.row_format, device)
            shard.packed.copy_(tile[torch.arange(len(shard.packed), device=device) % len(tile)])
        elif "norm" in name:
            shard.fill_(1)
        else:
            shard.normal_(std=0.002 if "lora_B" in name else 0.02)
    for buffer in module.buffers():
        buffer.zero_()
    body = module.get_base_model().model
    body.rotary_emb = type(body.rotary_emb)(body.config).to(device)
    return module


class Command(Contender):
    """What the command builds, from a config instead of a checkpoint."""

    def __init__(self, shape: str, ranks: int, flags: str = "") -> None:
        self.config, self.ranks, self.flags = models.config_of(shape), ranks, flags
        self.device = default_device()
        models.simulated_world(ranks, self.device)
        options = options_for(Load(1, 32, "recompute"), ranks, flags)
        module = build(self.config, **build_options(options, self.config, self.device))
        self.module = fill_randomly(module, self.device)
        models.keep_gradients_local(module)

    def stepper(self, load: Load) -> Stepper:
        options = options_for(load, self.ranks, self.flags)
        return Stepper(Model(self.module, options, self.device), options)

    @property
    def model(self) -> Any:
        return self.module

    def samples(self, lengths: Any) -> list[Any]:
        random, words = np.random.default_rng(0), self.config.vocab_size
        return [(random.integers(words, size=n), np.ones(n, bool)) for n in lengths]

    def prepare(self, load: Load) -> Callable[[], float]:
        stepper = self.stepper(load)
        step = [self.samples(own) for own in load.sample_lengths() for _ in range(self.ranks)]
        # The fake group's all-reduce adds nothing, which leaves this rank's share of the loss.
        return lambda: stepper.train(step, 1e-5, 1)["loss"] * self.ranks
