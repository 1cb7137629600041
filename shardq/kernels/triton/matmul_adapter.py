"""An adapter's term in the fused matmuls: `narrow = input @ down.T`, and then `narrow @ up.T`.

[Note: dependent launch] For a few tokens `narrow` is all latency, and the matmul needs it only at
its end. So on Hopper the matmul starts while `narrow` is still being computed, by programmatic
dependent launch, and waits for it there. No other kernel may be launched between the two.
"""

import triton
import triton.language as tl

from shardq.kernels.triton.ptx import let_next_kernel_start, wait_for_last_kernel


@triton.jit(do_not_specialize=["unused"])
def down_kernel(
    input, down, narrow, unused, COLUMNS: tl.constexpr, RANK: tl.constexpr, TILE: tl.constexpr
):
    """A program for each value of `narrow`."""
    let_next_kernel_start()
    rank, token = tl.program_id(0), tl.program_id(1)
    total = tl.zeros((TILE,), tl.float32)
    for first in tl.static_range(0, COLUMNS, TILE):
        column = first + tl.arange(0, TILE)
        left = tl.load(input + token * COLUMNS + column, column < COLUMNS, 0.0)
        right = tl.load(down + rank * COLUMNS + column, column < COLUMNS, 0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(narrow + token * RANK + rank, tl.sum(total))


@triton.jit
def add_adapter(total, narrow, up, token, live, row, ROWS: tl.constexpr, RANK: tl.constexpr):
    """`total + up @ narrow.T`, for a column of rows and a row of tokens."""
    wait_for_last_kernel()
    for first in range(0, RANK, 16):
        rank = first + tl.arange(0, 16)
        left = tl.load(up + row * RANK + rank[None, :], row < ROWS, 0.0)
        total = tl.dot(left, tl.load(narrow + token * RANK + rank[:, None], live, 0.0), total)
    return total
