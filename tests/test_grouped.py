"""The grouped product: its reference against dense products, and Triton against the reference."""

import sys
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from shardq import to_nf4
from shardq.kernels import grouped
from shardq.kernels.grouped import reference
from shardq.nn import experts as nn_experts
from shardq.nn.experts import Experts, Stack, mix
from tests import tables
from tests.checks import dense_elements, relative_error, saved_for_backward, slow_on_cpu

fast = pytest.importorskip("shardq.kernels.triton.grouped")
launches = sys.modules[fast.product.__module__]

# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
needs_variable_loops = pytest.mark.skipif(
    not torch.cuda.is_available()
    and Version(version("triton")) < Version("3.7")
    and Version(version("numpy")) >= Version("2.4"),
    reason="with this NumPy, Triton 3.6's interpreter cannot read a loop's bounds from a tensor",
)


def ends_of(counts, device):
    return torch.tensor(counts, device=device).cumsum(0).int()


def sources_of(counts, tokens, device):
    return torch.randint(tokens, (sum(counts),), device=device)


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert relative_error(actual, expected) < 2 * torch.finfo(actual.dtype).eps


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm_and_its_gradient_decode_no_stack(device, transposed):
    weight = to_nf4(torch.randn(4, 32, 48, device=device))
    weight = weight.mT if transposed else weight
    input = torch.randn(9, weight.shape[1], device=device, requires_grad=True)
    ends = ends_of([4, 0, 5, 0], device)
    output, saved = saved_for_backward(lambda: F.grouped_mm(input, weight, offs=ends))
    expected = torch.cat([input[:4] @ weight[0].dequantize(), input[4:] @ weight[2].dequantize()])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, input, grad) for y in (output, expected)))
    assert dense_elements(saved) <= input.numel()


def random_stack(experts, inputs, outputs, inputs_first, bias, rank, device):
    shape = (experts, inputs, outputs) if inputs_first else (experts, outputs, inputs)
    sizes = [(experts, outputs), (experts, rank, inputs), (experts, rank, outputs)]
    tensors = [
        (0.3 * torch.randn(size, device=device)).requires_grad_() if present else None
        for size, present in zip(sizes, (bias, rank, rank), strict=True)
    ]
    return Stack(to_nf4(0.2 * torch.randn(shape, device=device)), inputs_first, *tensors)


def through(stack, row, expert):
    weight = stack.weight.dequantize()[expert]
    out = row @ (weight if stack.inputs_first else weight.T)
    if stack.down is not None:
        out = out + row @ stack.down[expert].T @ stack.up[expert]
    return out if stack.bias is None else out + stack.bias[expert]


@given(
    choices=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=5),
    weighted=st.sampled_from(["input", "middle", "output"]),
    inputs_first=st.booleans(),
    rank=st.sampled_from([0, 3]),
    count=st.sampled_from([4, 6]),
)
def test_mix_equals_a_loop_over_pairs(device, choices, weighted, inputs_first, rank, count):
    """With four experts, some choices are another rank's."""
    first = random_stack(count, 24, 20, inputs_first, True, rank, device)
    last = random_stack(count, 20, 24, inputs_first, weighted == "output", rank, device)
    tokens = torch.randn(len(choices), 24, device=device, requires_grad=True)
    weights = torch.rand(len(choices), 2, device=device, requires_grad=True)
    leaves = [t for t in (tokens, weights, *first[2:], *last[2:]) if t is not None]
    expected = torch.zeros_like(tokens) + sum(0 * leaf.sum() for leaf in leaves)
    for token, pair in enumerate(choices):
        for share, expert in zip(weights[token], pair, strict=True):
            if expert < count:
                before, after = (share, 1) if weighted == "input" else (1, share)
                middle = through(first, tokens[token] * before, expert).tanh()
                expected[token] += after * through(last, middle, expert)
    chosen = torch.tensor(choices, device=device)
    pairs = int((chosen < count).sum()) if count == 4 else None
    arguments = Experts(first, torch.tanh, last, weighted), tokens, chosen, weights, pairs
    output, grad = mix(*arguments), torch.randn_like(tokens)
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(output, expected, **close)
    grads = (torch.autograd.grad(y, leaves, grad) for y in (output, expected))
    torch.testing.assert_close(*grads, **close)
    with torch.no_grad():
        torch.testing.assert_close(mix(*arguments), expected, **close)


def stack_of(kind, shape, device):
    if kind in ("mxfp4", "nvfp4", "int4"):
        return tables.random_weight(kind, *shape)[0].to(device)
    options = {"odd": {"block_size": 16, "scaler_block_size": 4}, "nf4": {}}[kind]
    return to_nf4(torch.randn(shape, device=device), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("way", "kind", "shape", "counts", "rank", "gather"),
    [
        ("fused", "nf4", (5, 32, 128), [0, 18, 0, 3, 0], 0, False),
        ("fused", "odd", (3, 37, 150), [70, 0, 1], 5, True),
        ("fused", "mxfp4", (2, 40, 96), [0, 130], 20, False),
        slow_on_cpu("fused", "nf4", (2, 136, 200), [290, 350], 16, True),
        ("decoded", "nf4", (3, 136, 144), [66, 0, 2], 3, True),
        pytest.param("decoded", "nvfp4", (2, 64, 48), [0, 5], 0, False, marks=pytest.mark.slow),
        pytest.param("fused", "int4", (1, 16, 256), [1], 16, False, marks=pytest.mark.slow),
    ],
)
def test_product(device, dtype, monkeypatch, transposed, way, kind, shape, counts, rank, gather):
    monkeypatch.setattr(launches, "DECODED_BYTES", 1)
    weight, ends = stack_of(kind, shape, device), ends_of(counts, device)
    rows = weight.packed.view(*shape[:2], -1)
    rows[torch.tensor(counts) == 0] = 255  # Any use of an expert with no tokens would show.
    inputs, outputs = shape[1:] if transposed else shape[:0:-1]

    def random(*size):
        return torch.randn(size, device=device, dtype=dtype)

    thin = (random(sum(counts), rank), random(len(counts), rank, outputs)) if rank else None
    bias = random(len(counts), outputs) if rank else None
    input = (
        (random(9, inputs), sources_of(counts, 9, device))
        if gather
        else (random(sum(counts), inputs), None)
    )
    arguments = *input, rows, weight.row_format, transposed, ends, thin, bias
    actual, expected = (random(sum(counts) + 1, outputs).fill_(7) for _ in range(2))
    getattr(launches, way)(*arguments, actual[:-1])
    reference.product(*arguments, expected[:-1])
    assert_close(actual[:-1], expected[:-1])
    assert (actual[-1] == 7).all()


@needs_variable_loops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rank", "counts"), [(3, [0, 70, 1]), (70, [2, 0]), (16, [0, 0])])
@pytest.mark.parametrize("gather", [False, True])
def test_thin_products(device, dtype, rank, counts, gather):
    ends, total = ends_of(counts, device), sum(counts)
    shapes = (total, 130), (len(counts), rank, 130), (total, rank)
    wide, factor, narrow = (torch.randn(s, device=device, dtype=dtype) for s in shapes)
    rows = (wide[:9], sources_of(counts, 9, device) % max(total, 1)) if gather else (wide, None)
    for name, arguments in (("narrow", (*rows, factor)), ("outer", (narrow, *rows))):
        actual, expected = (getattr(k, name)(*arguments, ends) for k in (fast, reference))
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


@needs_variable_loops
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "pairs"), [slow_on_cpu(1, None), slow_on_cpu(5, None), (5, 7)])
def test_a_layer_through_triton(device, dtype, monkeypatch, tokens, pairs):
    def cast(stack):
        leaves = (t.detach().to(dtype).requires_grad_() for t in stack[2:])
        return Stack(*stack[:2], *leaves)

    first = cast(random_stack(4, 32, 40, False, True, 2, device))
    last = cast(random_stack(4, 40, 32, True, True, 2, device))
    input = torch.randn(tokens, 32, device=device, dtype=dtype, requires_grad=True)
    choices = torch.arange(2 * tokens, device=device).view(-1, 2) * 3 % 4
    if pairs:
        choices.view(-1)[pairs:] = 4
    weights, grad = torch.rand(tokens, 2, device=device), torch.randn_like(input)
    arguments = Experts(first, torch.tanh, last, "output"), input, choices, weights, pairs
    results = []
    for kernels in (fast, reference):
        monkeypatch.setattr(grouped, "_kernels", lambda *_, kernels=kernels: kernels)
        assert nn_experts.kernels_for(input) is kernels
        output = mix(*arguments)
        with torch.no_grad():
            inferred = mix(*arguments)
        grads = torch.autograd.grad(output, (input, *first[2:], *last[2:]), grad)
        results.append((output, inferred, *grads))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 4 * torch.finfo(dtype).eps
