"""Time the fused matmul under many launch settings, to derive the rule in `tiles.py`.

python -m benchmarks.tiles --out results
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import timing
from shardq import to_nf4
from shardq.format import RowFormat
from shardq.kernels import ops
from shardq.kernels.triton.matmul import Matmul
from shardq.kernels.triton.matmul_narrow import narrow_kernel
from shardq.kernels.triton.matmul_wide import wide_kernel
from shardq.kernels.triton.tiles import Tile, card_of

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda", 0)
SHAPES = [(8192, 8192), (4096, 4096), (2048, 2048), (1024, 1024)]


def narrow(tokens, rows, depth, stages):
    return Tile(True, tokens, rows, depth, 1, 4, stages)


def wide(tokens, rows, depth, stages, *splits):
    return [Tile(False, tokens, rows, depth, n, rows // 16, stages) for n in splits]


_8 = [narrow(8, 16, 128, 3), narrow(8, 16, 256, 2)]
_32 = [narrow(16, 16, 128, 3), *wide(32, 64, 256, 3, 1, 2, 4)]
_128 = [*wide(64, 64, 256, 3, 1, 2), *wide(128, 64, 128, 3, 1, 2), *wide(128, 128, 128, 4, 2)]
CANDIDATES = {1: [narrow(1, 16, 256, 2), *_8], 8: _8, 32: [*_8, *_32], 128: [*_32, *_128]}

# Triton's cache keys depend on which kernel is hashed first, and must match the workers'.
hash((narrow_kernel, wide_kernel))


def candidates(tokens, rows, columns):
    """Settings that give the card enough programs, but not many times too many."""
    for tile in CANDIDATES[tokens]:
        programs = -(-rows // tile.rows) * -(-tokens // tile.tokens) * tile.splits
        if 48 <= programs <= 1100:
            yield tile


def build(tile, rows, columns):
    return Matmul(tile, card_of(DEVICE), RowFormat(columns), rows, False, DTYPE, DEVICE)


def compile_one(case):
    try:
        build(*case).compile()
    except Exception as error:  # noqa: BLE001  (one bad setting must not end the sweep)
        print(case, repr(error)[:200])


def sweep(rows, columns, token_counts):
    fmt, weight = RowFormat(columns), to_nf4(torch.randn(rows, columns, device=DEVICE, dtype=DTYPE))
    copies = [weight.packed.clone() for _ in range(timing.copies_past_cache(weight.packed.nbytes))]
    for tokens in token_counts:
        x = torch.randn(tokens, columns, device=DEVICE, dtype=DTYPE)
        exact = x.double() @ weight.dequantize(torch.float64).T
        calls = {"cuBLAS": lambda w, x=x: x @ ops.dequantize(w, fmt, DTYPE).T}
        for tile in candidates(tokens, rows, columns):
            product = build(tile, rows, columns).bind(x.shape)
            calls[str(tuple(tile))] = lambda w, x=x, product=product: product(x, w, None)
        for name, call in calls.items():
            try:
                error = ((call(copies[0]) - exact).norm() / exact.norm()).item()
            except Exception as failure:  # noqa: BLE001
                print(name, repr(failure)[:200])
                continue
            time_us = timing.median(timing.device_times([partial(call, w) for w in copies]))
            yield {"shape": (rows, columns, tokens), "tile": name, "us": time_us, "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--tokens", type=int, nargs="+", default=list(CANDIDATES))
    args = parser.parse_args()
    cases = {
        (tile, *shape)
        for shape, tokens in itertools.product(SHAPES, args.tokens)
        for tile in candidates(tokens, *shape)
    }
    began = time.time()
    with multiprocessing.get_context("spawn").Pool(min(14, os.cpu_count())) as pool:
        pool.map(compile_one, cases, chunksize=1)
    print(f"compiled {len(cases)} kernels in {time.time() - began:.0f} s")
    args.out.mkdir(exist_ok=True)
    results = []
    for result in itertools.chain.from_iterable(sweep(*shape, args.tokens) for shape in SHAPES):
        print(*result.values(), flush=True)
        results.append(result)
        (args.out / "tiles.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
