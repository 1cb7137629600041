"""Calls that launch every Triton kernel, at the widths of real models.

To cover a new kernel, add a function here that calls it on CPU tensors, as its users do. Launches
only compile, so the tensors' values mean nothing.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from shardq.format import SERVED, RowFormat, format_for
from shardq.kernels.feedback import TILE
from shardq.kernels.search import levels
from shardq.kernels.step.reference import ClampedSwiglu, Heads
from shardq.kernels.triton import (
    dequantize,
    feedback,
    generation,
    grouped,
    quantize,
    startup,
    step,
    tiles,
)
from shardq.kernels.triton.matmul import Matmul

CPU = torch.device("cpu")
USUAL, RAGGED = RowFormat(4096), RowFormat(1100, 32, double_quant=False)
EXPERT = RowFormat(2048)
CALLS = {}


class Call(NamedTuple):
    function: Callable[[], None]
    oldest: int = 80  # The first compute capability that it serves.
    sweep: bool = False  # Whether it needs --slow.
    aligned: bool = True  # No vector load can read rows that do not start at multiples of 16 bytes.
    gathers: tuple[str, ...] = ()  # Kernels that look up many single words, as in a table.


def compiled(**options):
    """Register a function, with any of `Call`'s options."""

    def register(function):
        CALLS[function.__name__] = Call(function, **options)
        return function

    return register


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def packed(fmt, *rows):
    return empty(*rows, fmt.row_bytes, dtype=torch.uint8)


@compiled(oldest=75)
def warm_up():
    startup._empty_kernel[(1,)](enable_fp_fusion=False)


@compiled(oldest=75, gathers=("codes_kernel",))
def codec(fmt=USUAL, dtype=torch.bfloat16):
    quantize(empty(8, fmt.columns, dtype=dtype), fmt)
    dequantize(packed(fmt, 8), fmt, dtype)


@compiled(oldest=75)
def rounding_with_feedback():
    weights, carry = empty(TILE, 14336, dtype=torch.float32), torch.empty(TILE, TILE)
    codes = empty(*weights.shape, dtype=torch.uint8)
    feedback.round_tile(weights, weights, weights, carry, codes, levels(CPU, "nf4")[:2])


@compiled()
def fused_matmuls(fmt=USUAL, dtype=torch.bfloat16, narrow=True, rank=0):
    card = tiles.card_of(CPU)
    for tokens, tile in tiles.tiles_for(card, 4096, fmt):
        if narrow or not tile.narrow:
            input = empty(tokens, fmt.columns, dtype=dtype)
            product = Matmul(tile, card, fmt, 4096, True, dtype, CPU, rank).bind(input.shape)
            factors = (empty(rank, fmt.columns), empty(4096, rank)) if rank else ()
            product(input, packed(fmt, 4096), empty(4096, dtype=dtype), *factors)


@compiled()
def fused_matmuls_with_an_adapter():
    fused_matmuls(rank=48)


@compiled(oldest=75, sweep=True, aligned=False)
def codec_of_ragged_rows():
    codec(RAGGED, torch.float16)


@compiled(sweep=True, aligned=False)
def fused_matmuls_of_ragged_rows():
    fused_matmuls(RAGGED, torch.float16)


@compiled(sweep=True)
def wide_matmuls_of_blocks_of_32(block_size=32):
    for double_quant in (True, False):
        fused_matmuls(RowFormat(4096, block_size, double_quant=double_quant), narrow=False)


@compiled(sweep=True, gathers=("wide_kernel",))
def wide_matmuls_of_blocks_of_16():
    """Each thread reads more words of scales than of codes."""
    wide_matmuls_of_blocks_of_32(16)


@compiled(sweep=True)
def wide_matmuls_of_larger_blocks():
    for block_size in (64, 512):
        wide_matmuls_of_blocks_of_32(block_size)


@compiled()
def merge():
    fmt, factors = RowFormat(4096), (torch.empty(16, 4096), torch.empty(1024, 16))
    step.decode_merged(packed(fmt, 1024), fmt, *factors, 2.0, empty(1024, 4096))


@compiled()
def int8_rounding():
    fmt, peaks = RowFormat(4096), torch.empty(4096)
    weight, codes = packed(fmt, 1024), empty(1024, 4096, dtype=torch.int8)
    for transposed in (False, True):
        step.measure_weight(weight, fmt, torch.bfloat16, transposed, peaks)
        step.decode_to_int8(weight, fmt, torch.bfloat16, transposed, peaks, codes)
    for width in (4096, 28672):
        step.round_to_int8(empty(1, width))


@compiled()
def int8_product():
    for outputs, inputs, rank in ((6144, 4096, 48), (4096, 14336, 0), (2880, 2880, 16)):
        left, right = (empty(rows, inputs, dtype=torch.int8) for rows in (256, outputs))
        thin = (empty(256, rank), empty(outputs, rank)) if rank else None
        out = empty(256, outputs)
        step.int8_product(left, torch.empty(256), right, torch.empty(outputs), thin, out)


@compiled()
def gate():
    joined, shares = empty(8, 28672), empty(8, 1)
    step.gate_backward(joined, step.gate_forward(joined, "silu"), "gelu_tanh")
    grad = step.weighted_gate_forward(joined, shares, "silu")
    for activation in ("silu", ClampedSwiglu(1.702, 7.0)):
        step.weighted_gate_backward(joined, shares, grad, activation)


@compiled()
def heads():
    joined, norm = empty(2, 6144), (1e-6, 0.0)
    for part, pairs in (
        (Heads(0, 32, 128, 128, "halves"), 64),
        (Heads(0, 8, 256, 512, "halves", norm=norm), 32),
        (Heads(0, 32, 192, 192, "pairs", rotates_end=True), 32),
    ):
        arguments = joined, part, part.norm and empty(part.size), *empty(2, 2, pairs)
        step.heads_backward(*arguments, step.heads_forward(*arguments), False, joined)


@compiled()
def convolution():
    arguments = empty(8, 8192), empty(4, 8192), empty(8, dtype=torch.int32)
    step.convolve_backward(*arguments, step.convolve_forward(*arguments))


@compiled()
def attention_softmax():
    logits = torch.empty(2, 64, 128)
    arguments = logits, empty(8, dtype=torch.int32), 0.5, 50.0, torch.bfloat16
    _, lse = step.attention_softmax(*arguments)
    step.attention_softmax_backward(*arguments, logits, lse, lse)


@compiled()
def norm():
    hidden = empty(8, 4096)
    step.norm_forward(hidden, hidden[0], (1e-6, 1.0), hidden)
    step.norm_backward(hidden, hidden[0], (1e-6, 1.0), hidden, hidden)


@compiled()
def softmax():
    step.log_softmax_at(empty(1, 128256), empty(1, dtype=torch.int64), 1.0, None, True)


@compiled()
def expert_products(fmt=EXPERT, rows=1536, counts=(1024,)):
    launches = sys.modules[grouped.product.__module__]
    stack, ends = packed(fmt, 8, rows), empty(8, dtype=torch.int32)
    ways = [*((launches.fused, count) for count in counts), (launches.decoded, 1024)]
    for transposed in (False, True):
        inputs, outputs = (rows, fmt.columns) if transposed else (fmt.columns, rows)
        for way, count in ways:
            input = empty(count, inputs), torch.zeros(count, dtype=torch.int64)
            added = (empty(count, 16), empty(8, 16, outputs)), empty(8, outputs)
            with mock.patch.object(F, "grouped_mm", return_value=empty(count, outputs)):
                way(*input, stack, fmt, transposed, ends, *added, empty(count, outputs))
    grouped.chosen_product(empty(1, fmt.columns), stack, fmt, False, ends.long())


@compiled(sweep=True)
def expert_products_of_other_sizes():
    expert_products(counts=(8, 256))
    expert_products(RowFormat(2880, 32, table="fp4"), 2880, (8, 256, 1024))


@compiled()
def expert_adapters():
    wide, ends = (empty(64, 2048), empty(64, dtype=torch.int64)), empty(8, dtype=torch.int32)
    grouped.outer(grouped.narrow(*wide, empty(8, 16, 2048), ends), *wide, ends)
    grouped.collect(empty(64, 2048), empty(8, 8, dtype=torch.int64))


@compiled()
def paged_attention(shapes=((32, 8, 128, 128),), scores=(0.1, None, None, None), sinks=None):
    for heads, key_heads, size, value_size in shapes:
        pools = (empty(2, 64, key_heads, width) for width in (size, value_size))
        stored = *pools, empty(2, 4, dtype=torch.int64)
        for sequences, longest in ((1, 1), (256, 1), (1, 64)):
            batch = (empty(n, dtype=torch.int64) for n in (sequences, sequences + 1, 256))
            query = empty(sequences * longest, heads, size)
            generation.attention(query, *stored, *batch, longest, scores, sinks)


@compiled(sweep=True)
def paged_attention_of_other_families():
    paged_attention([(64, 8, 64, 64)], (0.1, 128, None, None), torch.empty(64))
    paged_attention([(16, 4, 256, 256), (32, 4, 512, 512)], (0.1, 1024, 50.0, None))
    paged_attention([(40, 8, 128, 128), (16, 16, 192, 128)], (0.1, None, None, 8192))


@compiled(aligned=False)  # It reads one token's vectors at a time.
def recurrence():
    keys, values, gates = empty(4, 16, 128), empty(4, 32, 128), torch.empty(4, 32)
    batch = torch.empty(2, 32, 128, 128), *(empty(n, dtype=torch.int64) for n in (1, 2))
    generation.delta_rule(keys, keys, values, gates, empty(4, 32), *batch)


def _readers(fmt):
    """Every kernel that decodes a weight."""
    weight, factors = packed(fmt, 1024), (torch.empty(16, 4096), torch.empty(1024, 16))
    dequantize(weight, fmt, torch.bfloat16)
    fused_matmuls(fmt)
    step.decode_merged(weight, fmt, *factors, 2.0, empty(1024, 4096))
    codes = empty(1024, 4096, dtype=torch.int8)
    step.decode_to_int8(weight, fmt, torch.bfloat16, False, torch.empty(4096), codes)
    expert_products(fmt)


for _name, _fmt in {
    **{table: format_for(4096, table=table) for table in SERVED if table != "iq4_nl"},
    "published_nvfp4": RowFormat(4096, 16, table="fp4", scale_type="e4m3_divided"),
    "offsets": RowFormat(4096, 128, table="int4", scale_type="float16", offsets=True),
}.items():
    # With blocks of 16, each thread reads more words of scales than of codes.
    _gathers = ("wide_kernel", "fused_kernel") if _fmt.block_size == 16 else ()
    CALLS[f"readers_of_{_name}"] = Call(partial(_readers, _fmt), sweep=True, gathers=_gathers)
