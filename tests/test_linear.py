"""Matrix products: values, gradients, and what backward keeps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from shardq import linear_nf4, quantize_, to_nf4
from tests.checks import dense_elements, relative_error, saved_for_backward

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

PRODUCTS = [
    lambda x, w, b: F.linear(x, w, b),
    lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    lambda x, w, b: F.linear(x, w).add_(b),
    lambda x, w, b: F.linear(x, w, b).mul_(2),
    lambda x, w, b: x @ w.t() + b,
    lambda x, w, b: torch.addmm(b, x.reshape(-1, 130), w.T),
    lambda x, w, b: torch.addmm(b, x.reshape(-1, 130), w.T, beta=2, alpha=0.5),
    lambda x, w, b: torch.mm(w, x.reshape(-1, 130).T).T + b,
    lambda x, w, b: torch.mv(w, x.reshape(-1, 130)[0]) + b,
    lambda x, w, b: F.linear(F.linear(x, w, b), w.T),
    lambda x, w, b: torch.stack([x, x], -1).reshape(1, -1, 130, 2).permute(3, 1, 0, 2) @ w.T + b,
]


def run(product, x, weight, bias):
    x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
    output, saved = saved_for_backward(lambda: product(x, weight, bias))
    grad = torch.linspace(-1, 2, output.numel(), device=x.device).view(output.shape)
    output.backward(grad.to(output.dtype))
    return (output, x.grad, bias.grad), saved


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3)])
@pytest.mark.parametrize("product", PRODUCTS)
def test_matches_float64_and_keeps_no_dense_weight(product, leading, dtype, device):
    weight = to_nf4(torch.randn(70, 130, device=device).mul(0.1).to(dtype))
    x, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((*leading, 130), (70,)))
    actual, saved = run(product, x, weight, bias)
    expected, _ = run(product, x.double(), weight.dequantize(torch.float64), bias.double())
    assert dense_elements(saved) < weight.numel()
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, dtype)
        assert relative_error(ours, exact) < TOLERANCE[dtype]


@pytest.mark.parametrize("product", [*PRODUCTS[:6], linear_nf4])
def test_autocast(product, device):
    weight = to_nf4(torch.randn(70, 130, device=device))
    x, bias = torch.randn(4, 130, device=device), torch.randn(70, device=device)
    mixed = torch.autocast(device.type, torch.bfloat16)
    actual, saved = run(mixed(product), x, weight, bias)
    expected, _ = run(mixed(product), x, weight.dequantize(), bias)
    assert dense_elements(saved) < weight.numel()
    for ours, dense in zip(actual, expected, strict=True):
        assert ours.dtype == dense.dtype and relative_error(ours, dense) < 1e-2


def test_linear_nf4_decodes_to_the_inputs_dtype(device):
    weight = to_nf4(torch.randn(8, 64, device=device, dtype=torch.bfloat16))
    x, bias = torch.randn(3, 64, device=device), torch.randn(8, device=device)
    expected = F.linear(x, weight.dequantize(torch.float32), bias)
    torch.testing.assert_close(linear_nf4(x, weight, bias), expected)
    torch.testing.assert_close(linear_nf4(x, weight, bias=bias), expected)


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_empty_products(tokens, rows, columns, device):
    like = {"device": device, "dtype": torch.bfloat16}
    weight, x = to_nf4(torch.randn(rows, columns, **like)), torch.randn(tokens, columns, **like)
    bias = torch.ones(rows, **like)
    assert torch.equal(F.linear(x, weight, bias), torch.ones(tokens, rows, **like))


def test_mismatches_raise_as_for_a_dense_weight(device):
    weight = to_nf4(torch.randn(8, 64, device=device))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(torch.ones(2, 63, device=device), weight)
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        F.linear(torch.ones(2, 64, device=device).half(), weight)
    with pytest.raises(RuntimeError):
        F.linear(torch.ones(2, 64, device=device), weight, torch.ones(7, device=device))


def test_second_derivatives(device):
    weight = to_nf4(torch.randn(3, 20, device=device))
    x = torch.randn(2, 20, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: linear_nf4(x, weight).tanh(), x)


@pytest.mark.parametrize("change", [lambda w: w.zero_(), lambda w: w.packed.zero_()])
def test_a_weight_changed_before_backward_is_caught(change, device):
    weight = to_nf4(torch.randn(8, 64, device=device))
    output = F.linear(torch.ones(64, device=device, requires_grad=True), weight)
    change(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()


def test_forward_mode_derivatives(device):
    weight = to_nf4(torch.randn(8, 64, device=device, dtype=torch.bfloat16))
    x, tangent = torch.randn(2, 3, 64, device=device, dtype=torch.bfloat16)
    with forward_ad.dual_level():
        output = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), weight))
    assert relative_error(output.tangent, F.linear(tangent, weight)) < 1e-2


def test_autocast_saves_the_weight_itself_and_not_a_copy(device):
    weight = to_nf4(torch.randn(64, 8, device=device))
    x = torch.randn(2, 64, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        _, (saved,) = saved_for_backward(lambda: torch.addmm(x.new_zeros(8), x, weight))
    assert saved.packed.data_ptr() == weight.packed.data_ptr()


def test_inference_mode(device):
    layer, x = quantize_(nn.Linear(64, 8, device=device)), torch.randn(2, 3, 64, device=device)
    expected = F.linear(x, layer.weight.dequantize(), layer.bias)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(x @ layer.weight.T + layer.bias, expected)


def test_grouped_products_keep_no_dense_stack(device):
    like = {"device": device, "dtype": torch.bfloat16}
    experts = to_nf4(torch.randn(3, 32, 64, **like))
    ends = torch.tensor([16, 16, 48], device=device, dtype=torch.int32)
    x, bias = torch.randn(48, 64, **like), torch.zeros(32, **like)

    def grouped(x, w, b):
        return F.grouped_mm(x, w.transpose(-2, -1), offs=ends) + b

    def one_by_one(x, w, b):
        return torch.cat([F.linear(x[:16], w[0]), F.linear(x[16:], w[2])]) + b

    expected, _ = run(one_by_one, x, experts.dequantize(), bias)
    for product in (grouped, one_by_one):
        actual, saved = run(product, x, experts, bias)
        assert dense_elements(t for t in saved if t.shape != x.shape) < experts[0].numel()
        for ours, dense in zip(actual, expected, strict=True):
            assert relative_error(ours, dense) < 1e-2


@pytest.mark.parametrize("inner", [(), (3,), (2, 3)])
@pytest.mark.parametrize("call", [F.linear, linear_nf4, "module"])
def test_jagged_inputs(call, inner, device):
    layer = quantize_(nn.Linear(130, 70, device=device))
    offsets = torch.tensor([0, 2, 2, 5], device=device)

    def jagged(values, weight, bias):
        x = torch.nested.nested_tensor_from_jagged(values, offsets)
        if call == "module":
            y = torch.func.functional_call(layer, {"bias": bias}, x)
        else:
            y = call(x, weight, bias)
        assert y.is_nested and y.shape == (*x.shape[:-1], 70)
        return y.values()

    values = torch.randn(5, *inner, 130, device=device)
    actual, saved = run(jagged, values, layer.weight, layer.bias)
    expected, _ = run(F.linear, values, layer.weight.dequantize(), layer.bias)
    assert dense_elements(saved) < layer.weight.numel()
    for ours, dense in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, dense)
