"""Triton's kernels of generation against their references."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from shardq import to_nf4
from shardq.kernels.generation import agrees, reference
from tests.checks import relative_error, slow_on_cpu
from tests.test_grouped import DTYPES, needs_variable_loops

fast = pytest.importorskip("shardq.kernels.triton.generation")


def batch_of(counts, device):
    """Slots in another order, and starts."""
    slots = torch.arange(len(counts), 0, -1, device=device)
    return slots, slots.new_tensor([0, *accumulate(counts)])


@needs_variable_loops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("counts", [(1,), (1, 1, 1), (1, 1, 1, 1, 1), (20, 1, 3)])
@pytest.mark.parametrize(
    ("heads", "sizes", "scores", "has_sinks"),
    [
        ((6, 2), (32, 32), (0.2, None, None, None), False),
        ((2, 1), (24, 16), (0.2, 10, 1.5, None), True),
        slow_on_cpu((2, 2), (256, 256), (0.1, None, None, 16), False),
        slow_on_cpu((20, 1), (16, 16), (0.1, 70, None, None), True),
    ],
)
def test_paged_attention(device, dtype, counts, heads, sizes, scores, has_sinks):
    ends = [140, 1, 64, 65, 9][: len(counts)]
    slots, starts = batch_of(counts, device)
    table = torch.randperm(18, device=device).view(6, 3)
    # What no token has written may be anything.
    pools = [
        torch.full((18, 64, heads[1], n), torch.nan, dtype=dtype, device=device) for n in sizes
    ]
    for slot, end in zip(slots, ends, strict=True):
        places = (table[slot, :, None] * 64 + torch.arange(64, device=device)).flatten()[:end]
        for pool in pools:
            pool.flatten(0, 1)[places] = torch.randn(end, *pool.shape[2:]).to(pool)
    positions = torch.cat([torch.arange(end - n, end) for end, n in zip(ends, counts, strict=True)])
    query = torch.randn(sum(counts), heads[0], sizes[0]).to(pools[0])
    sinks = 2 * torch.randn(heads[0], device=device) if has_sinks else None
    batch = table, slots, starts, positions.to(device), max(counts)
    actual, expected = (
        k.attention(query, *pools, *batch, scores, sinks) for k in (fast, reference)
    )
    assert relative_error(actual, expected) < 2 * torch.finfo(dtype).eps
    arguments = query, *pools, *batch, scores, sinks
    assert agrees(lambda *_: actual, reference.attention, arguments)
    assert not agrees(lambda *_: actual.roll(1, 1), reference.attention, arguments)


@needs_variable_loops
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_recurrence_and_its_first_use_check(device, dtype):
    query, key = F.normalize(torch.randn(2, 6, 1, 24), dim=3).to(device, dtype)
    value, gates = torch.randn(6, 2, 40).to(key), torch.rand(2, 6, 2, device=device)
    inputs, batch = (query, key, value, -gates[0], gates[1].to(dtype)), batch_of((4, 1, 1), device)
    before = torch.randn(5, 2, 24, 40, device=device)
    ours, theirs = before.clone(), before.clone()
    assert agrees(fast.delta_rule, reference.delta_rule, (*inputs, ours, *batch))
    assert torch.equal(ours, before)
    actual, expected = (
        fast.delta_rule(*inputs, ours, *batch),
        reference.delta_rule(*inputs, theirs, *batch),
    )
    assert relative_error(actual, expected) < torch.finfo(dtype).eps
    assert relative_error(ours, theirs) < 1e-5 and torch.equal(ours[[0, 4]], before[[0, 4]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns"), [(19, 128), (70, 2560)])
@pytest.mark.parametrize("tokens", [1, 5, 33, *map(slow_on_cpu, (9, 32, 128, 256, 257))])
def test_an_adapters_term_joins_the_product(device, dtype, rows, columns, tokens):
    weight = to_nf4(torch.randn(rows, columns, dtype=dtype, device=device) / columns**0.5)
    shapes = (tokens, columns), (rows,), (48, columns), (rows, 48)
    input, bias, down, up = (torch.randn(shape).to(device, dtype) for shape in shapes)
    down /= columns**0.5
    expected = F.linear(input.double(), weight.dequantize().double(), bias.double())
    expected += input.double() @ down.double().T @ up.double().T / 8
    for kernels in (fast, reference):
        actual = kernels.adapted_linear(input, weight.packed, weight.row_format, bias, down, up / 8)
        assert relative_error(actual, expected) < torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 16])
def test_a_dependent_launch_waits_for_the_adapters_first_product(device, tokens):
    """The matmul is tiny beside that product, and a graph leaves no gap between their launches."""
    like = {"device": device, "dtype": torch.bfloat16}
    weight, input = to_nf4(torch.randn(16, 4096, **like)), torch.zeros(tokens, 4096, **like)
    factors = torch.randn(1024, 4096, **like), torch.randn(16, 1024, **like)
    arguments = input, weight.packed, weight.row_format, None, *factors
    fast.adapted_linear(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = fast.adapted_linear(*arguments)
    for _ in range(20):
        input.normal_()
        graph.replay()
        assert relative_error(actual, reference.adapted_linear(*arguments)) < 0.01


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_update_below_the_last_bit_counts_on_average(device, dtype):
    weight = to_nf4(torch.randn(256, 64, dtype=dtype, device=device))
    input, step = torch.randn(8, 64).to(device, dtype), torch.finfo(dtype).eps / 4
    down, packed = input.new_zeros(16, 64), (weight.packed, weight.row_format, None)
    input[:, 0], down[:, 0] = 1, 1 / 16
    without, nudged = (
        fast.adapted_linear(input, *packed, down, input.new_full((256, 16), value)).double()
        for value in (0, step)
    )
    assert (nudged - without).mean().item() == pytest.approx(step, rel=0.4)
