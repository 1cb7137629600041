"""Quantizing into the tables that servers run."""

import copy

import pytest
import torch
from torch import nn

from shardq import NF4Tensor, quantize_, to_nf4
from shardq.format import SERVED, RowFormat
from shardq.kernels import ops, reference
from tests.checks import relative_error

each_table = pytest.mark.parametrize("table", SERVED)
# Of normal weights, with the search.
ERRORS = {"int4": 0.083, "iq4_nl": 0.078, "mxfp4": 0.114, "nvfp4": 0.084}


def parts_of(weight):
    return reference.read_parts(weight.packed, weight.row_format)


@each_table
@pytest.mark.parametrize("size", [2e-3, 1.0, 300.0])
def test_error_and_bits(table, size):
    dense = size * torch.randn(16, 4096, generator=torch.Generator().manual_seed(0))
    weight = to_nf4(dense, table=table)
    assert weight.row_format.served_as == table
    assert f"table='{table}'" in repr(weight)
    bits = {"mxfp4": 4.25, "nvfp4": 4.53125}.get(table, 4.5)
    assert 8 * weight.packed.numel() / dense.numel() == bits
    error = relative_error(weight.float(), dense)
    assert error < ERRORS[table]
    assert error < relative_error(to_nf4(dense, table=table, search=False).float(), dense)


@pytest.mark.parametrize("table", ["int4", "mxfp4", "nvfp4"])
def test_scales_are_exact_in_bfloat16(table):
    weight = to_nf4(torch.randn(8, 256) * torch.logspace(-6, 1, 8)[:, None], table=table)
    scales = parts_of(weight).scales
    assert torch.equal(scales.bfloat16().float(), scales)
    if table != "int4":  # And so are the values.
        assert torch.equal(weight.dequantize(torch.bfloat16).float(), weight.float())


@each_table
def test_rows_packed_apart_give_the_same_bytes(table):
    dense = torch.randn(12, 200) * torch.logspace(-7, 1, 12)[:, None]
    dense[3] = dense[7, :64] = 0
    whole = to_nf4(dense, table=table)
    fmt = whole.row_format
    packed = torch.cat([to_nf4(rows, table=table).packed for rows in dense.split(5)])
    if fmt.has_tensor_scale:
        reference.rebase_(packed, fmt, reference.largest_factor(packed, fmt))
        assert len(parts_of(whole).tensor_scales.unique()) == 1
    assert torch.equal(packed, whole.packed)
    assert not whole.float()[dense == 0].any()


@each_table
def test_writing_a_weights_own_values_back_hardly_changes_them(table):
    weight = to_nf4(torch.randn(16, 256), table=table)
    assert (
        relative_error(torch.zeros_like(weight).copy_(weight.float()).float(), weight.float())
        < 2e-3
    )


@each_table
@pytest.mark.parametrize("dtype", ops.DTYPES)
def test_extremes_stay_finite_or_are_refused(table, dtype):
    dense = torch.randn(3, 64).to(dtype)
    dense[0, 0], dense[1, 0], dense[2] = torch.finfo(dtype).max, torch.finfo(dtype).min, 1e-38
    if SERVED[table][2] == "float16" and dtype != torch.float16:
        with pytest.raises(ValueError, match=r"scales are float16\. Use table='nf4'"):
            to_nf4(dense, table=table)
    else:
        values = to_nf4(dense, table=table).dequantize()
        assert values.isfinite().all()
        assert (values[:2, 0] / dense[:2, 0] > 0.7).all()
    for bad, cause in ((torch.nan, "NaN"), (torch.inf, "Inf")):
        with pytest.raises(ValueError, match=cause):
            to_nf4(torch.full_like(dense, bad), table=table)


def test_options():
    dense = torch.randn(2, 64)
    assert to_nf4(dense, 32, table="IQ4_NL").row_format.served_as == "iq4_nl"
    assert NF4Tensor.from_tensor(dense, table="nvfp4").block_size == 16
    assert torch.equal(to_nf4(dense, table="nf4").packed, to_nf4(dense).packed)
    with pytest.raises(ValueError, match="'q8'; use one of nf4, int4, iq4_nl, mxfp4, nvfp4"):
        to_nf4(dense, table="q8")
    with pytest.raises(ValueError, match="block_size is 64, but servers hold int4 in blocks of 32"):
        to_nf4(dense, 64, table="int4")


@pytest.mark.parametrize(
    ("scale_type", "scale"), [("float16", 1e-9), ("e8m0", 3.0), ("e8m0", -2.0), ("e4m3", 1.01)]
)
def test_a_scale_that_the_type_cannot_hold_is_refused(scale_type, scale):
    fmt = RowFormat(32, 32, table="fp4", scale_type=scale_type)
    parts = reference.read_parts(torch.zeros(1, fmt.row_bytes, dtype=torch.uint8), fmt)
    with pytest.raises(ValueError, match=f"not exact as {scale_type}"):
        reference.write_parts(parts._replace(scales=torch.tensor([[scale]])), fmt)


def test_columns_with_different_tensor_scales_are_joined_densely():
    pieces = [to_nf4(size * torch.randn(2, 32), table="nvfp4") for size in (1e-6, 1)]
    assert torch.equal(torch.cat(pieces, 1), torch.cat([piece.float() for piece in pieces], 1))


@each_table
def test_rows_that_are_not_whole_blocks_stay_dense(table):
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 40), nn.Linear(40, 8))
    with pytest.warns(UserWarning, match=r"stay dense.*: 1\.weight \(and 1 like it\)"):
        quantize_(model, table=table)
    assert [isinstance(layer.weight, NF4Tensor) for layer in model] == [True, False, False]


@each_table
def test_calibration_keeps_the_outputs_closer(table):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 32)).requires_grad_(False)
    dense[2].weight *= 50
    x = torch.randn(2048, 24) @ torch.randn(24, 96) / 5 + 0.1 * torch.randn(2048, 96)
    plain = quantize_(copy.deepcopy(dense), table=table)
    tuned = quantize_(copy.deepcopy(dense), table=table, calibration=[{"input": x[:1024]}])
    errors = [relative_error(model(x[1024:]), dense(x[1024:])) for model in (plain, tuned)]
    assert errors[1] < 0.7 * errors[0]
    for model in (plain, tuned) if table == "nvfp4" else ():
        shared = torch.cat([parts_of(model[index].weight).tensor_scales for index in (0, 2)])
        assert len(shared.unique()) == 1


@pytest.mark.gpu
@each_table
def test_a_gpu_gives_the_same_bytes(table):
    dense = (torch.randn(256, 2880) * torch.logspace(-6, 0, 256)[:, None]).bfloat16()
    on_gpu = to_nf4(dense.cuda(), table=table)
    assert torch.equal(on_gpu.packed.cpu(), to_nf4(dense, table=table).packed)
    assert torch.equal(on_gpu.float().cpu(), on_gpu.cpu().float())
