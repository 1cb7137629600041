"""The solver that calibration runs on each matrix."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardq.format import RowFormat
from shardq.kernels import ops
from shardq.quantize import solver


def inputs(tokens, width, device="cpu"):
    """Correlated and of unequal sizes, like a layer's; the same mixture on every call."""
    generator = torch.Generator().manual_seed(1)
    mixture = torch.randn(8, width, generator=generator)
    sizes = torch.randn(width, generator=generator).exp()
    return ((torch.randn(tokens, 8) @ mixture + torch.randn(tokens, width)) * sizes).to(device)


def usage(x):
    return solver.usage_of(x.T @ x, len(x))


def output_error(dense, packed, fmt, x, rows_are_inputs=False):
    error = ops.dequantize(packed, fmt, torch.float32) - dense.float()
    return (x @ (error if rows_are_inputs else error.T)).square().sum()


@pytest.mark.parametrize("rows_are_inputs", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"double_quant": False}, {"search": False}, {"block_size": 16}]
)
def test_cuts_the_error_on_unseen_inputs(options, rows_are_inputs, device):
    dense = torch.randn((200, 72) if rows_are_inputs else (72, 200), device=device).bfloat16()
    fmt, unseen = RowFormat(dense.shape[1], **options), inputs(512, 200, device)
    solved = solver.solve(dense, usage(inputs(4096, 200, device)), fmt, rows_are_inputs)
    errors = [
        output_error(dense, packed, fmt, unseen, rows_are_inputs)
        for packed in (solved, ops.quantize(dense, fmt))
    ]
    assert errors[0] < 0.3 * errors[1]


def test_the_search_alone_helps_where_inputs_are_unrelated():
    dense, fmt = torch.randn(64, 256), RowFormat(256)
    x = torch.diag(torch.randn(256).mul(1.5).exp())
    solved = solver.solve(dense, solver.usage_of(x * x, 10**6), fmt, False)
    plain = ops.quantize(dense, fmt)
    assert output_error(dense, solved, fmt, x) < 0.6 * output_error(dense, plain, fmt, x)


def test_rows_are_independent():
    dense, fmt, used = torch.randn(48, 200), RowFormat(200), usage(inputs(1024, 200))
    parts = [solver.solve(part, used, fmt, False) for part in dense.split([1, 0, 31, 16])]
    assert torch.equal(torch.cat(parts), solver.solve(dense, used, fmt, False))


@pytest.mark.parametrize(
    ("moments", "tokens"),
    [
        (torch.eye(64), solver.FEWEST_TOKENS - 1),
        (torch.zeros(64, 64), 1000),
        (torch.full((64, 64), torch.nan), 1000),
        (torch.eye(64) * torch.inf, 1000),
        (torch.ones(64, 64) - 0.9 * torch.eye(64), 1000),
    ],
    ids=["few tokens", "all dead", "nan", "inf", "indefinite"],
)
def test_useless_moments_give_the_plain_bytes(moments, tokens):
    dense, fmt = torch.randn(8, 64), RowFormat(64)
    packed = solver.solve(dense, solver.usage_of(moments, tokens), fmt, False)
    assert torch.equal(packed, ops.quantize(dense, fmt))


@pytest.mark.parametrize("fault", ["dead inputs", "one token, repeated"])
def test_a_poor_sample_does_little_harm_to_other_inputs(fault):
    dense, fmt, x = torch.randn(64, 256), RowFormat(256), torch.randn(512, 256)
    x = x * (torch.arange(256) % 2) if fault == "dead inputs" else x[:1].expand(512, -1)
    solved, plain = solver.solve(dense, usage(x), fmt, False), ops.quantize(dense, fmt)
    each = torch.eye(256)[::2]
    assert output_error(dense, solved, fmt, each) < 1.6 * output_error(dense, plain, fmt, each)


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.integers(1, 100),
    st.sampled_from([1, 3, 256]),
    st.booleans(),
    st.booleans(),
    st.lists(st.integers(-150, 130), min_size=7, max_size=7),
)
def test_any_finite_weights_give_finite_ones(dtype, columns, group, double, by_input, exponents):
    sizes = (2.0 ** torch.tensor(exponents).double()).repeat_interleave(16)[:columns]
    largest = torch.finfo(dtype).max
    dense = (torch.randn(5, columns) * sizes).clamp(-largest, largest).to(dtype)
    fmt = RowFormat(columns, 16, group, double)
    packed = solver.solve(dense, usage(inputs(64, 5 if by_input else columns)), fmt, by_input)
    decoded = ops.dequantize(packed, fmt, dtype)
    assert decoded.isfinite().all()
    assert not decoded[:, sizes < 2.0**-149 / 64].any()
    assert (decoded.double() - dense).abs().max() <= dense.abs().max() + 2.0**-117


def test_zero_blocks_stay_zero_and_packed_values_stay_as_they_are():
    fmt = RowFormat(256)
    dense = torch.randn(16, 256) * (torch.arange(256) >= 64)
    dense = ops.dequantize(ops.quantize(dense, RowFormat(256, search=False)), fmt, torch.float32)
    packed = solver.solve(dense, usage(inputs(1024, 256)), fmt, False)
    assert torch.equal(ops.dequantize(packed, fmt, torch.float32), dense)
