"""Weights whose table is not NF4, through every route that decodes one."""

import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from shardq import to_nf4
from shardq.format import TABLES, ZERO_CODE, RowFormat
from shardq.kernels import reference
from shardq.kernels.step import reference as step_reference
from tests.checks import relative_error
from tests.tables import FORMATS, random_weight

each_format = pytest.mark.parametrize("kind", FORMATS)
# Triton's interpreter takes seconds for each.
each_format_in_kernels = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("offsets", "e4m3") else pytest.mark.slow_on_cpu)
        for kind in FORMATS
    ],
)


def test_padding_is_zero_in_every_table_that_has_one():
    assert all(len(values) == 16 for values in TABLES.values())
    assert all(values[ZERO_CODE] == 0 for values in TABLES.values() if 0 in values)
    with pytest.raises(ValueError, match="table is 'fp8'; use one of nf4, fp4, int4"):
        RowFormat(64, table="fp8")


@each_format
def test_values_products_and_gradients(kind):
    weight, dense = random_weight(kind, 7, 200)
    assert torch.equal(weight.dequantize(), dense)
    x = torch.randn(3, 200, requires_grad=True)
    torch.compiler.reset()  # Each format compiles anew.
    for linear in (F.linear, torch.compile(F.linear, backend="aot_eager", fullgraph=True)):
        output = linear(x, weight)
        torch.testing.assert_close(output, x @ dense.T)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0][0], dense.sum(0))
    assert torch.equal(F.embedding(torch.tensor([5, 0]), weight), dense[[5, 0]])
    assert torch.equal(weight[:, 128:].clone().dequantize(), dense[:, 128:])
    assert torch.equal(F.pad(weight, (0, 9, 0, 1)).float(), F.pad(dense, (0, 9, 0, 1)))
    assert not torch.zeros_like(weight).float().any()


@each_format
def test_columns_are_cut_joined_and_written_exactly(kind):
    weight, dense = random_weight(kind, 5, 328)
    pieces = [piece.clone() for piece in weight.split(128, 1)]
    assert torch.equal(torch.cat(pieces, 1).packed, weight.packed)
    target = torch.zeros_like(weight)
    for index in (1, 2, 0):
        target[:, 128 * index : 128 * (index + 1)].copy_(pieces[index])
    assert torch.equal(target.packed, weight.packed)
    assert torch.equal(target.float(), dense)
    fmt = weight.row_format
    again = reference.write_parts(reference.read_parts(weight.packed, fmt), fmt)
    assert torch.equal(again, weight.packed)


@each_format
def test_tables_never_mix(kind):
    weight, dense = random_weight(kind, 4, 128)
    nf4 = to_nf4(dense, weight.block_size, double_quant=weight.double_quant)
    for dim in (0, 1):
        assert torch.equal(torch.cat([weight, nf4], dim), torch.cat([dense, nf4.float()], dim))
    again = to_nf4(weight, weight.block_size, double_quant=weight.double_quant)
    assert torch.equal(again.packed, nf4.packed)
    with pytest.warns(UserWarning, match="requantizes"):
        assert torch.equal(torch.zeros_like(nf4).copy_(weight).packed, nf4.packed)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4"])
def test_writing_dense_values_uses_the_weights_own_table(kind):
    weight, dense = random_weight(kind, 9, 256)
    torch.testing.assert_close(
        torch.zeros_like(weight).copy_(dense).float(), dense, rtol=3e-7, atol=0
    )
    fresh = torch.randn(9, 256)
    fresh[0] = 0
    assert relative_error(weight.copy_(fresh).float(), fresh) < 0.12
    assert not weight.float()[0].any()
    fresh[1, 1] = torch.finfo(torch.float32).max
    assert weight.copy_(fresh).float().isfinite().all()
    with pytest.raises(ValueError, match="NaN"):
        weight.copy_(fresh * torch.nan)


@each_format
def test_a_weight_is_stored_as_the_first_version_that_can_say_it(kind):
    weight, dense = random_weight(kind, 3, 128)
    assert weight.__reduce_ex__(2)[1][0] == (2 if kind in ("mxfp4", "nvfp4", "int4") else 3)
    version, _, fields = to_nf4(dense).__reduce_ex__(2)[1]
    assert version == 1
    assert "table" not in fields
    torch.save(weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded.row_format == weight.row_format
    assert torch.equal(loaded.float(), dense)


@each_format_in_kernels
def test_triton_kernels_read_the_table(kind, device):
    pytest.importorskip("triton")
    from shardq.kernels import triton as kernels
    from shardq.kernels.triton import step
    from shardq.kernels.triton.matmul import Matmul
    from shardq.kernels.triton.tiles import card_of, tiles_for

    weight, dense = (t.to(device) for t in random_weight(kind, 64, 128))
    packed, fmt, half = weight.packed, weight.row_format, torch.float16
    # The same layout under another table comes first, to show up a cache that ignores tables.
    other = replace(fmt, table="fp4" if fmt.table != "fp4" else "int4", offsets=False)
    some = packed[:, : other.row_bytes]
    expected = reference.dequantize(some, other, torch.float32)
    assert torch.equal(kernels.dequantize(some, other, torch.float32), expected)
    assert torch.equal(kernels.dequantize(packed, fmt, torch.float32), dense)

    x = torch.randn(2, 128, device=device).to(half)
    for tile in {tile.narrow: tile for _, tile in tiles_for(card_of(device), 64, fmt)}.values():
        product = Matmul(tile, card_of(device), fmt, 64, False, half, device).bind(x.shape)
        assert relative_error(product(x, packed, None), x.float() @ dense.T) < 1e-3

    step.decode_merged(packed, fmt, None, None, 1.0, merged := torch.empty_like(dense, dtype=half))
    assert torch.equal(merged, dense.to(half))
    codes = []
    for twin in (step, step_reference):
        twin.measure_weight(packed, fmt, half, False, peaks := dense.new_zeros(64))
        codes.append(torch.empty_like(dense, dtype=torch.int8))
        twin.decode_to_int8(packed, fmt, half, False, peaks, codes[-1])
    assert (codes[0].int() - codes[1]).abs().max() <= 1


@each_format_in_kernels
@pytest.mark.parametrize("columns", [pytest.param(1024, marks=pytest.mark.slow_on_cpu), 72])
def test_triton_kernels_of_experts_and_gradients_read_the_table(kind, columns, device):
    pytest.importorskip("triton")
    from shardq.kernels.triton import step
    from shardq.kernels.triton.grouped import chosen_product

    weight, dense = (t.to(device) for t in random_weight(kind, 2, 64, columns))
    stack, fmt = weight.packed.unflatten(0, (2, 64)), weight.row_format
    choices = torch.tensor([1, 0], device=device)
    for dtype in (torch.float16, torch.bfloat16) if device.type == "cuda" else (torch.float16,):
        for transposed in (False, True):
            x = torch.randn(2, 64 if transposed else columns, device=device).to(dtype)
            expected = x.float()[:, None] @ (dense if transposed else dense.mT)[choices]
            found = chosen_product(x, stack, fmt, transposed, choices)
            assert relative_error(found, expected[:, 0]) < torch.finfo(dtype).eps
        codes = []
        for twin in (step, step_reference) if columns % 128 == 0 else ():
            twin.measure_weight(weight.packed, fmt, dtype, True, peaks := dense.new_zeros(columns))
            codes.append(dense.new_empty(columns, 128, dtype=torch.int8))
            twin.decode_to_int8(weight.packed, fmt, dtype, True, peaks, codes[-1])
            assert (codes[0].int() - codes[-1]).abs().max() <= 1


@pytest.mark.gpu
@each_format
def test_products_of_every_size_on_a_gpu(kind):
    weight, dense = (t.cuda() for t in random_weight(kind, 520, 2880))
    assert torch.equal(weight.dequantize(), dense)
    assert not torch.zeros_like(weight).dequantize().any()
    low = torch.nn.Parameter(weight, requires_grad=False).bfloat16()
    for tokens in (1, 8, 32, 128, 300):
        x = torch.randn(tokens, 2880, device="cuda", dtype=torch.bfloat16)
        assert relative_error(F.linear(x, low), x.float() @ dense.T) < 2**-7
