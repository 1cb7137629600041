"""A mixture of experts beside Unsloth and dense PEFT, and the choices of the grouped product.

python -m benchmarks.experts steps      # needs a GPU of 80 GB, and 12 GB of temporary disk
python -m benchmarks.experts products   # needs a GPU
python -m benchmarks.experts steps --shape tiny-experts --tokens 64 --no-unsloth   # any device
"""

from __future__ import annotations

import importlib
import itertools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.contenders import Load
from benchmarks.report import Report, default_device, parser
from benchmarks.step import write_random_model
from benchmarks.workers import Worker

# Qwen3-30B-A3B's two stacks and Mixtral's last, with the tokens for the average expert.
_STACKS = {
    (128, 1536, 2048): (4, 32, 128, 256, 1024),
    (128, 2048, 768): (32, 256, 1024),
    (8, 4096, 14336): (256, 512, 1024),
}
_TILES = [
    (64, 64, 64, 4, 3, 2),
    (128, 128, 64, 4, 3, 2),
    (128, 128, 64, 8, 3, 2),
    (256, 128, 64, 8, 3, 2),
]


def compare_steps(args: Any, folder: Path, report: Report) -> None:
    load = Load(1, args.tokens, "recompute")
    workers = {
        "shardq": Worker("benchmarks.simulated:Command", args.shape, 1),
        "shardq, 8-bit optimizer": Worker(
            "benchmarks.simulated:Command", args.shape, 1, "--optimizer adamw-8bit"
        ),
        "dense bf16 with PEFT": Worker("benchmarks.contenders:DenseExperts", folder),
    }
    if args.unsloth:
        workers["Unsloth"] = Worker("benchmarks.contenders:Unsloth", folder, True, args.tokens)
    for worker in workers.values():
        worker.ask("measure", load, 1, 1)
    write_random_model(args.shape, folder)
    ready = {}
    for name, worker in workers.items():
        with report.attempt(name):
            worker.answer(args.timeout)
            ready[name] = worker
    for name, worker in ready.items():
        for routing in ("even", "skewed"):
            with report.attempt(f"{name}, {routing}"):
                if routing == "skewed":
                    worker.ask("skew_routers").answer(args.timeout)
                facts = worker.ask("measure", load, args.steps).answer(args.timeout)
                report.add("Steps", {"library": name, "routing": routing, **facts})
        with report.attempt(f"{name}, decoding"):
            ms = worker.ask("decode").answer(args.timeout)
            report.add("One token", {"library": name, "ms": ms})


def compare_products(report: Report) -> None:
    """Forward and backward with random routing: bf16, decoding first, and each fused tile."""
    from triton.testing import do_bench

    from shardq import to_nf4

    launches: Any = importlib.import_module("shardq.kernels.triton.grouped.product")
    device = default_device()
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    clock = partial(do_bench, warmup=2, rep=10)
    for (experts, *shape), counts in _STACKS.items():
        dense = random(experts, *shape)
        weight = to_nf4(dense)
        packed = weight.packed.view(experts, shape[0], -1), weight.row_format
        for transposed, each in itertools.product((False, True), counts):
            outputs, inputs = shape[::-1] if transposed else shape
            input, out = (random(each * experts, width) for width in (inputs, outputs))
            choices = torch.randint(experts, (len(input),), device=device)
            ends = choices.bincount(minlength=experts).cumsum(0).int()
            call = (input, None, *packed, transposed, ends, None, None, out)
            row = {"stack": str((experts, *shape)), "backward": transposed, "tokens each": each}
            right = dense if transposed else dense.mT
            row["bf16 ms"] = clock(partial(F.grouped_mm, input, right, offs=ends))
            row["shardq ms"] = clock(partial(launches.product, *call))
            row["decoded"] = clock(partial(launches.decoded, *call))
            for tile in map(launches.Tile._make, _TILES):
                with mock.patch.object(launches, "tile_for", lambda *_, tile=tile: tile):
                    row[f"fused {tuple(tile)}"] = clock(partial(launches.fused, *call))
            report.add("Products", row)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("part", choices=("steps", "products"))
    cli.add_argument("--shape", default="qwen3-30b-a3b-8-layers")
    cli.add_argument("--tokens", type=int, default=4096)
    cli.add_argument("--steps", type=int, default=5, help="timed steps")
    cli.add_argument("--timeout", type=float, default=600, help="seconds")
    cli.add_argument("--no-unsloth", dest="unsloth", action="store_false")
    args = cli.parse_args()
    report = Report(f"expert-{args.part}", args.out)
    if args.part == "products":
        compare_products(report)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare_steps(args, Path(folder), report)
    report.finish()


if __name__ == "__main__":
    main()
