"""The training step's Triton kernels against their references; interpreted without a GPU."""

import importlib

import pytest
import torch

from shardq import to_nf4
from shardq.kernels import step
from shardq.kernels.step import reference
from shardq.kernels.step.reference import Heads
from tests.checks import relative_error

fast = pytest.importorskip("shardq.kernels.triton.step")

# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert relative_error(actual, expected) < max(torch.finfo(actual.dtype).eps, 1e-5)


def assert_same_codes(actual, expected):
    """Sums in another order may tip a value that lies between two codes."""
    difference = (actual.int() - expected.int()).abs()
    assert difference.max() <= 1 and difference.float().mean() < 0.002


@pytest.mark.parametrize(
    ("shape", "rank", "options"),
    [
        ((64, 512), 16, {}),
        ((37, 301), 5, {"block_size": 16, "scaler_block_size": 4}),
        ((40, 96), 40, {"double_quant": False}),
        ((33, 70), 0, {}),
        pytest.param((4100, 4160), 64, {}, marks=pytest.mark.gpu),
    ],
)
def test_decode_merged(device, dtype, shape, rank, options):
    weight = to_nf4(torch.randn(shape, device=device), **options)
    down, up = (0.3 * torch.randn(s, device=device) for s in ((rank, shape[1]), (shape[0], rank)))
    factors = (down, up) if rank else (None, None)
    for scale in (0.5, -0.25):
        outs = torch.full((2, shape[0] + 2, shape[1]), 7.0, dtype=dtype, device=device)
        for kernels, out in zip((fast, reference), outs, strict=True):
            kernels.decode_merged(weight.packed, weight.row_format, *factors, scale, out[1:-1])
        assert_close(outs[0, 1:-1], outs[1, 1:-1])
        torch.testing.assert_close(*outs, rtol=0.02, atol=0.02)  # No single value is misplaced.
        assert (outs[0, [0, -1]] == 7).all()
        assert rank or torch.equal(*outs)


def test_a_small_update_is_dithered_as_in_the_reference(device, dtype):
    weight = to_nf4(torch.randn(64, 192, device=device).to(dtype))
    # Powers of two, so that both compute the same sum before they round it.
    down, up = torch.ones(1, 192, device=device), torch.full((64, 1), 2.0**-14, device=device)
    outs = torch.empty(3, 64, 192, dtype=dtype, device=device)
    for kernels, scale, out in zip((fast, reference, fast), (1.0, 1.0, 0.0), outs, strict=True):
        kernels.decode_merged(weight.packed, weight.row_format, down, up, scale, out)
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])
    assert torch.equal(outs[2], weight.dequantize())


@pytest.mark.parametrize("scale", [1.0, -4.0])
def test_each_update_is_rounded_by_its_own_size(device, dtype, scale):
    weight = to_nf4(torch.randn(64, 192, device=device).to(dtype))
    down, up = (2.0 ** torch.randint(-9, 1, s, device=device) for s in ((1, 192), (64, 1)))
    up[7], up[9] = torch.nan, torch.inf  # A diverged adapter must show.
    outs = torch.empty(2, 64, 192, dtype=dtype, device=device)
    for kernels, out in zip((fast, reference), outs, strict=True):
        kernels.decode_merged(weight.packed, weight.row_format, down, up, scale, out)
    torch.testing.assert_close(*outs, rtol=0, atol=0, equal_nan=True)
    assert outs[0, 7].isnan().all() and outs[0, 9].isinf().all()


@pytest.mark.parametrize("columns", [64, 576, 4096, 33024])
def test_round_to_int8(device, dtype, columns):
    matrix = torch.randn(4, columns, dtype=dtype, device=device)
    matrix[1], matrix[2, -3] = 0, 200
    (codes, peaks), expected = fast.round_to_int8(matrix), reference.round_to_int8(matrix)
    assert_same_codes(codes, expected[0])
    torch.testing.assert_close(peaks, expected[1], rtol=1e-5, atol=0)
    matrix[0, -1], matrix[3, 0] = torch.nan, torch.inf
    assert fast.round_to_int8(matrix)[1].isfinite().tolist() == [False, True, True, False]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (192, 320)])
def test_decode_to_int8(device, dtype, shape, transposed):
    weight, results = to_nf4(torch.randn(shape, device=device), 16 if shape[0] == 64 else 64), []
    lines, length = shape[::-1] if transposed else shape
    for kernels in (fast, reference):
        peaks = torch.zeros(lines, device=device)
        out = torch.zeros(lines, length + 128, dtype=torch.int8, device=device)
        arguments = (weight.packed, weight.row_format, dtype, transposed, peaks)
        kernels.measure_weight(*arguments)
        kernels.decode_to_int8(*arguments, out[:, 64:-64])
        results.append((out, peaks))
    assert_same_codes(results[0][0], results[1][0])
    assert_close(results[0][1], results[1][1])


@pytest.mark.parametrize("card", [None, (8, 163), (8, 99)], ids=["own", "sm_80", "sm_89"])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "rank"),
    [
        (1, 64, 64, 0),
        (130, 192, 320, 48),
        (2200, 256, 64, 16),
        pytest.param(4099, 6144, 4096, 48, marks=pytest.mark.gpu),
    ],
)
def test_int8_product(device, dtype, tokens, outputs, inputs, rank, card):
    """The tiles of cards before Hopper, with their pointer loads, run on later ones too."""
    from shardq.kernels.triton.step.int8_product import tile_for
    from shardq.kernels.triton.tiles import card_of, card_with

    tile = card and tile_for(card_with(108, card[0], card[1] << 10))
    if tile and device.type == "cuda" and card_of(device).shared_bytes < card[1] << 10:
        pytest.skip("needs more shared memory")
    operands = [
        part
        for count in (tokens, outputs)
        for part in reference.round_to_int8(torch.randn(count, inputs, device=device))
    ]
    thin = tuple(torch.randn(n, rank, dtype=dtype, device=device) for n in (tokens, outputs))
    outs = torch.full((2, tokens + 1, outputs), 7.0, dtype=dtype, device=device)
    fast.int8_product(*operands, thin if rank else None, outs[0, :-1], tile)
    reference.int8_product(*operands, thin if rank else None, outs[1, :-1])
    assert_close(*outs[:, :-1])
    assert (outs[0, -1] == 7).all()


def test_int8_product_cuts_what_32_bits_cannot_index(device, dtype, monkeypatch):
    module = importlib.import_module("shardq.kernels.triton.step.int8_product")
    monkeypatch.setattr(module, "MOST_THIN_VALUES", 128 * 16)
    test_int8_product(device, dtype, 300, 64, 64, 16, None)


@pytest.mark.parametrize(("width", "offset"), [(4096, 0.0), (70, 1.0)])
def test_norm(device, dtype, width, offset):
    input, grad, residual = torch.randn(3, 3, 2, width, dtype=dtype, device=device)
    arguments = (input, torch.randn(width, dtype=dtype, device=device), (0.1, offset))
    for addend in (None, residual):
        ours, expected = (k.norm_forward(*arguments, addend) for k in (fast, reference))
        assert_close(ours[0], expected[0])
        assert torch.equal(ours[1], expected[1])
        assert_close(*(k.norm_backward(*arguments, grad, addend) for k in (fast, reference)))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", reference.ClampedSwiglu(1.702, 4.0)])
@pytest.mark.parametrize("width", [7, 2500])
def test_gate(device, dtype, width, activation):
    joined = 3 * torch.randn(2, 3, 2 * width, dtype=dtype, device=device)
    grad = torch.randn(3, 2, width, dtype=dtype, device=device).transpose(0, 1)
    assert_close(*(k.gate_forward(joined, activation) for k in (fast, reference)))
    assert_close(*(k.gate_backward(joined, grad, activation) for k in (fast, reference)))
    weighted = joined[0], torch.rand(3, 1, dtype=dtype, device=device)
    assert_close(*(k.weighted_gate_forward(*weighted, activation) for k in (fast, reference)))
    grads = (k.weighted_gate_backward(*weighted, grad[0], activation) for k in (fast, reference))
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("heads", "pairs", "has_weight"),
    [
        (Heads(0, 16, 128, 128, "halves"), 64, False),
        (Heads(48, 9, 24, 48, "halves", norm=(1e-2, 1.0)), 3, True),
        (Heads(16, 3, 192, 192, "pairs", rotates_end=True), 32, False),
        (Heads(0, 5, 16, 16, "pairs", norm=(1e-2, 0.5)), 8, False),
        (Heads(512, 3, 512, 512, norm=(1e-2, 0.0)), 1, True),
    ],
)
def test_heads(device, dtype, heads, pairs, has_weight):
    def draw(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    joined = draw(3, heads.start + heads.count * heads.stride + 8)
    arguments = joined, heads, draw(heads.size) if has_weight else None, *draw(2, 3, pairs)
    assert_close(*(k.heads_forward(*arguments) for k in (fast, reference)))
    grad = draw(heads.count, 3, heads.size).transpose(0, 1)
    for add in (False, True):
        outs = joined.clone(), joined.clone()
        for kernels, out in zip((fast, reference), outs, strict=True):
            kernels.heads_backward(*arguments, grad, add, out)
        assert_close(*outs)


@pytest.mark.parametrize(("width", "count"), [(512, 4), (70, 2)])
def test_convolution(device, dtype, width, count):
    input, grad = torch.randn(2, 37, width, dtype=dtype, device=device)
    firsts = torch.tensor([0] * 15 + [15] + [16] * 2 + [18] * 19, dtype=torch.int32, device=device)
    arguments = input, torch.randn(count, width, dtype=dtype, device=device), firsts
    assert_close(*(k.convolve_forward(*arguments) for k in (fast, reference)))
    assert_close(*(k.convolve_backward(*arguments, grad) for k in (fast, reference)))


@pytest.mark.parametrize(("keys", "cap"), [(64, None), (1088, 3.0)])
def test_attention_softmax(device, dtype, keys, cap):
    logits, grad = 8 * torch.randn(2, 2, 6, keys, device=device)
    earliest = torch.tensor([0, keys - 40, keys - 1], dtype=torch.int32, device=device)
    arguments = logits, earliest, 0.5, cap, dtype
    ours, (weights, lse) = (k.attention_softmax(*arguments) for k in (fast, reference))
    assert_close(ours[0], weights), assert_close(ours[1], lse)
    rest = grad, lse, torch.randn_like(lse)
    both = (k.attention_softmax_backward(*arguments, *rest) for k in (fast, reference))
    for pair in zip(*both, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("words", "scale", "cap"), [(101, 1.0, None), (9000, 0.5, 3.0)])
def test_log_softmax_at(device, dtype, words, scale, cap):
    logits = 4 * torch.randn(5, words, dtype=dtype, device=device)
    targets = torch.tensor([0, words - 1, 7, 7, 50], device=device)
    for differentiate in (False, True):
        copies = logits.clone(), logits.clone()
        ours = fast.log_softmax_at(copies[0], targets, scale, cap, differentiate)
        assert_close(ours, reference.log_softmax_at(copies[1], targets, scale, cap, differentiate))
        assert_close(*copies)
        assert torch.equal(copies[0], logits) != differentiate
    assert fast.log_softmax_at(logits, targets + 1, scale, cap, False)[1].isnan()


@pytest.mark.usefixtures("fallback_allowed")
def test_a_kernel_that_fails_to_build_gives_way_with_one_warning(device, dtype, monkeypatch):
    def broken(*_):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(step, "has_triton", lambda *_: True)
    monkeypatch.setattr(fast, "gate_forward", broken)
    kernels = step._kernels.__wrapped__(device, dtype)
    joined = torch.randn(3, 8, dtype=dtype, device=device)
    with pytest.warns(UserWarning, match="gate_forward failed .*PassManager") as caught:
        results = [kernels.gate_forward(joined, "silu") for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(result, reference.gate_forward(joined, "silu")) for result in results)
