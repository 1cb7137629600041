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
# Llama-3-8B's joined products, and a narrow one.
SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1024, 4096)]
# For the tokens of a tile: rows, warps, depth and stages.
_FEW = [(64, 4, 128, 3), (64, 4, 256, 3), (128, 8, 128, 3), (128, 4, 128, 3)]
_SHALLOW = [(64, 4, 64, 4), (128, 8, 64, 4)]
_MANY = [*_SHALLOW, (64, 4, 128, 3), (128, 4, 64, 3), (256, 8, 64, 3)]
WIDE = {16: _FEW, 32: _FEW, 64: [*_FEW, (64, 4, 64, 4)], 128: _MANY, 256: _SHALLOW}

# Triton's cache keys depend on which kernel is hashed first, and must match the workers'.
hash((narrow_kernel, wide_kernel))


def candidates(tokens, rows, columns):
    """Settings that give the card enough programs, but not many times too many."""
    if tokens == 16:
        yield from (Tile(True, 8, 16, 256, 1, 4, 2), Tile(True, 16, 16, 128, 1, 4, 3))
    for (height, warps, depth, stages), splits in itertools.product(WIDE[tokens], (1, 2, 4, 8)):
        if 60 <= -(-rows // height) * splits <= (900 if tokens <= 64 else 450):
            yield Tile(False, tokens, height, depth, splits, warps, stages)


def build(tile, rows, columns):
    return Matmul(tile, card_of(DEVICE), RowFormat(columns), rows, False, DTYPE, DEVICE)


def compile_one(case):
    try:
        build(*case).compile()
    except Exception as error:  # noqa: BLE001  (one bad setting must not end the sweep)
        print(case, repr(error)[:200])


def sweep(rows, columns, sizes):
    """A tile also serves up to four times its tokens, with more programs."""
    fmt, weight = RowFormat(columns), to_nf4(torch.randn(rows, columns, device=DEVICE, dtype=DTYPE))
    copies = [weight.packed.clone() for _ in range(timing.copies_past_cache(weight.packed.nbytes))]
    dense = [weight.dequantize() for _ in range(timing.copies_past_cache(2 * rows * columns))]
    for tokens in (1, 8, 9, 16, 32, 33, 64, 128, 256):
        x = torch.randn(tokens, columns, device=DEVICE, dtype=DTYPE)
        exact, shape = x.float() @ dense[0].float().T, (rows, columns, tokens)
        time_us = timing.median(timing.device_times([partial(torch.mm, x, w.T) for w in dense]))
        yield {"shape": shape, "tile": "bf16", "us": time_us}
        calls = {"decoded": lambda w, x=x: x @ ops.dequantize(w, fmt, DTYPE).T}
        serving = (size for size in sizes if size == 16 > tokens or size // 2 < tokens <= 4 * size)
        for tile in (tile for size in serving for tile in candidates(size, rows, columns)):
            product = build(tile, rows, columns).bind(x.shape)
            calls[str(tuple(tile))] = lambda w, x=x, product=product: product(x, w, None)
        for name, call in calls.items():
            try:
                error = ((call(copies[0]) - exact).norm() / exact.norm()).item()
            except Exception as failure:  # noqa: BLE001
                print(name, repr(failure)[:200])
                continue
            time_us = timing.median(timing.device_times([partial(call, w) for w in copies]))
            yield {"shape": shape, "tile": name, "us": time_us, "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--tokens", type=int, nargs="+", default=list(WIDE), help="of a tile")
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
