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

from benchmarks.contenders import Load
from benchmarks.report import Report, default_device, parser
from benchmarks.step import write_random_model
from benchmarks.workers import Worker


def compare_steps(args: Any, folder: Path, report: Report) -> None:
    load = Load(1, args.tokens, "recompute")
    workers = {
        "shardq": Worker("benchmarks.simulated:Command", args.shape, 1),
        "dense bf16 with PEFT": Worker("benchmarks.contenders:DenseExperts", folder),
    }
    if args.unsloth:
        workers["Unsloth"] = Worker("benchmarks.contenders:UnslothExperts", folder, args.tokens)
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


def compare_products(
    report: Report, experts: int = 128, hidden: int = 2048, inner: int = 768
) -> None:
    """Qwen3-30B-A3B's stacks, forward and backward: decoding first, and each fused tile."""
    from triton.testing import do_bench

    from shardq import to_nf4

    launches: Any = importlib.import_module("shardq.kernels.triton.grouped.product")
    on_gpu: Any = {"device": default_device(), "dtype": torch.bfloat16}
    tiles = [tile for _, tile in launches.TILES]
    for shape in ((2 * inner, hidden), (hidden, inner)):
        weight = to_nf4(torch.randn(experts, *shape, **on_gpu))
        stack = weight.packed.view(experts, shape[0], -1)
        for transposed, each in itertools.product((False, True), (4, 32, 128, 256, 512)):
            outputs, inputs = shape[::-1] if transposed else shape
            input, out = (torch.randn(each * experts, n, **on_gpu) for n in (inputs, outputs))
            ends = each * torch.arange(1, experts + 1, dtype=torch.int32, device=input.device)
            call = (input, stack, weight.row_format, transposed, ends, None, None, out)
            row = {"stack": str(shape), "backward": transposed, "tokens an expert": each}
            row["decoded ms"] = do_bench(partial(launches.decoded, *call))
            for tile in tiles:
                with mock.patch.object(launches, "TILES", ((each, tile),)):
                    row[f"fused {tuple(tile)} ms"] = do_bench(partial(launches.fused, *call))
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
