"""The command's step and the bytes that it moves, with expert parallelism and with plain FSDP2.

    torchrun --nproc-per-node 2 -m benchmarks.expert_parallel

Bytes are what the loopback interface carried, so nothing else may use it, and ranks on GPUs have
to share one card.
"""

from __future__ import annotations

import statistics
import time
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from benchmarks import models
from benchmarks.contenders import Load
from benchmarks.report import Report, parser
from benchmarks.simulated import fill_randomly, options_for
from shardq import _world
from shardq.finetune.run.step import Stepper
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.parallelism import build_options
from shardq.finetune.setup.plan import Planner
from shardq.hf.load.build import build


def _carried() -> int:
    _world.gather(None)
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure(args: Any, tokens: int, degree: int, device: torch.device) -> dict[str, Any]:
    config, ranks = models.config_of(args.shape), _world.size()
    flags = f"--expert-parallel {degree} --expert-rank {args.expert_rank}"
    options = options_for(Load(1, tokens, "recompute"), ranks, flags)
    torch.manual_seed(0)
    module = fill_randomly(build(config, **build_options(options, config, device)), device)
    stepper = Stepper(Model(module, options, device), options)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(ranks, tokens))
    sequences = [[(row, np.ones(tokens, bool))] for row in ids]
    stepper.train(sequences, 1e-5, 1)
    before, times = _carried(), []
    for _ in range(args.steps):
        began = time.perf_counter()
        stepper.train(sequences, 1e-5, 1)
        times.append(1e3 * (time.perf_counter() - began))
    sent = (_carried() - before) / args.steps / ranks
    plan = Planner(config, options, ranks).plan()
    return {
        "tokens a rank": tokens,
        "expert parallel": degree,
        "ms": statistics.median(times),
        "MiB a rank sends": sent / 2**20,
        "planned for weights": plan.gathered * (ranks - 1) / ranks / 2**20,
        "planned for tokens": plan.routed / 2**20,
    }


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", default="qwen3-30b-a3b-8-layers")
    cli.add_argument("--tokens", type=int, nargs="+", default=[4096])
    cli.add_argument("--expert-rank", type=int, default=4)
    cli.add_argument("--steps", type=int, default=3, help="timed steps")
    args = cli.parse_args()
    device = _world.join(timedelta(minutes=30))
    rows = [measure(args, n, degree, device) for n in args.tokens for degree in (1, _world.size())]
    if _world.rank() == 0:
        report = Report("expert-parallel", args.out)
        for row in rows:
            report.add(args.shape, row)
        report.finish()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
