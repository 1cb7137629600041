"""Quantizing and dequantizing one bf16 weight, beside bitsandbytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import shardq
from benchmarks import timing
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.weights import random_weight

BASELINE = "bitsandbytes"
Codec = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def codec(name: str) -> Codec:
    """A library's functions to quantize and to dequantize."""
    if name.startswith("shardq"):
        return partial(shardq.to_nf4, search=name == "shardq"), shardq.NF4Tensor.dequantize
    if name == "torchao":
        from torchao.quantization import NF4Tensor, to_nf4

        return to_nf4, NF4Tensor.get_original_weight
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    quantize = partial(
        quantize_4bit, blocksize=64, quant_type="nf4", compress_statistics=name == BASELINE
    )
    return quantize, lambda packed: dequantize_4bit(*packed)


CODECS = (BASELINE, "bitsandbytes-fp32-scales", "shardq", "shardq-no-search", "torchao")


def measure(name: str, weight: torch.Tensor, calls: int) -> tuple[dict[str, Any], dict[str, Any]]:
    quantize, dequantize = codec(name)
    copies = [quantize(weight) for _ in range(timing.copies_past_cache(weight.numel() // 2))]
    error = (dequantize(copies[0]).float() - weight.float()).norm() / weight.float().norm()
    before = timing.allocated()
    kept = quantize(weight)
    bits = (timing.allocated() - before) * timing.MIB * 8 / weight.numel()

    times = timing.wall_times(partial(quantize, weight), calls)
    quantizing = {
        "call us": timing.median(times),
        "spread %": timing.spread(times),
        "peak MiB": timing.peak_memory(partial(quantize, weight)),
        "bits a weight": bits or None,
        "relative error": float(error),
    }
    times = timing.wall_times(partial(dequantize, kept), calls)
    on_device = timing.device_times([partial(dequantize, copy) for copy in copies])
    peak = timing.peak_memory(partial(dequantize, kept))
    dequantizing = {
        "call us": timing.median(times),
        "spread %": timing.spread(times),
        "device us": timing.median(on_device),
        "GB/s written": ratio(weight.nbytes / 1e3, timing.median(on_device)),
        "peak MiB": peak,
        "beyond output MiB": None if peak is None else peak - weight.nbytes / timing.MIB,
    }
    return quantizing, dequantizing


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", nargs=2, type=int, default=(14336, 4096), metavar=("ROWS", "COLS"))
    cli.add_argument("--libraries", nargs="+", choices=CODECS, default=CODECS)
    cli.add_argument("--calls", type=int, default=20)
    args = cli.parse_args()

    torch.manual_seed(0)
    weight = random_weight(*args.shape, default_device())
    report = Report("kernels", args.out)
    report.notes.append(
        f"A Gaussian {args.shape[0]} x {args.shape[1]} bf16 weight, blocks of 64. Medians; call "
        "times include a synchronize, and device times come from a CUDA graph. Speed is relative "
        "to bitsandbytes with double quantization."
    )
    results: dict[str, dict[str, Any]] = {"Quantize": {}, "Dequantize": {}}
    for name in sorted(args.libraries, key=CODECS.index):
        with report.attempt(name):
            for (table, rows), row in zip(
                results.items(), measure(name, weight, args.calls), strict=True
            ):
                rows[name] = row
                speeds = {
                    f"{clock} speed": ratio(rows.get(BASELINE, {}).get(key), row[key])
                    for clock in ("call", "device")
                    if (key := f"{clock} us") in row
                }
                report.add(table, {"library": name} | row | speeds)
    with report.attempt("fill_"):
        floor = timing.median(timing.device_times([partial(torch.empty_like(weight).fill_, 1)]))
        report.add("Dequantize", {"library": "fill_ of the output alone", "device us": floor})
    with report.attempt("copy_"):
        # Dequantizing also reads half a byte a weight, and memory has one bus for both.
        count = (weight.nbytes + weight.numel() // 2) // 2
        pairs = [weight.view(torch.uint8).flatten()[:count].clone() for _ in range(4)]
        copies = [partial(pairs[n].copy_, pairs[n + 1]) for n in (0, 2)]
        floor = timing.median(timing.device_times(copies))
        report.add("Dequantize", {"library": "copy_ that moves as many bytes", "device us": floor})
    report.finish()


if __name__ == "__main__":
    main()
