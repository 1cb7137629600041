"""What each kind of operation does to an NF4Tensor."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

from shardq import NF4Tensor, quantize_, to_nf4
from tests.checks import assert_same_bytes


@pytest.fixture
def weight(device):
    return to_nf4(torch.randn(7, 200, device=device, dtype=torch.bfloat16))


@pytest.fixture
def stack(device):
    return to_nf4(torch.randn(3, 5, 128, device=device))


def reload(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.parametrize(
    "operation",
    [
        torch.clone,
        torch.detach,
        torch.Tensor.contiguous,
        torch.Tensor.cpu,
        copy.copy,
        copy.deepcopy,
        reload,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: t.to("cpu"),
        lambda t: t.to(device=t.device, copy=True),
        lambda t: t.t().t(),
        lambda t: t.view(-1).view(7, 200),
        lambda t: to_nf4(t),
    ],
)
def test_copies_keep_the_bytes(weight, operation):
    result = operation(weight)
    assert_same_bytes(result, weight)
    assert result.dtype == weight.dtype


VIEWS = [
    lambda t: t[1:],
    lambda t: t[::2],
    lambda t: t[-1],
    lambda t: t[1, 2:4],
    lambda t: t[:, 3],
    lambda t: t[..., 64:],
    lambda t: t[None],
    lambda t: t[:1].squeeze(0),
    lambda t: t[torch.tensor(1)],
    lambda t: t.narrow(1, 1, 2),
    lambda t: t.chunk(2)[1],
    lambda t: t.split([1, 0, 2])[2],
    lambda t: t.unbind(1)[4],
    lambda t: t.mT,
    lambda t: t.mT[2],
    lambda t: t.mT[:, 64:, 1:3],
    lambda t: t.mT[:, :, 1],
    lambda t: t.transpose(0, 1),
    lambda t: t.permute(1, 2, 0),
    lambda t: t.view(15, 128),
    lambda t: t.flatten(0, 1),
    lambda t: t.flatten(),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_views_stay_packed_and_alias(stack, view, mode):
    dense = stack.dequantize()
    with mode():
        result = view(stack)
        assert isinstance(result, NF4Tensor)
        assert torch.equal(result.dequantize(), view(dense))
        assert torch.equal(reload(result).dequantize(), view(dense))
        assert result.is_contiguous() == view(dense).is_contiguous()
        result.zero_()
        view(dense).zero_()
    assert torch.equal(stack.dequantize(), dense)


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: torch.cat([t, t[:1], t[:0]]),
        lambda t: torch.cat([t, t[:, :2]], 1),
        lambda t: torch.cat([t, t[..., :70]], -1),
        lambda t: torch.stack([t, t]),
        lambda t: t[[2, 0, 0]],
        lambda t: t[torch.tensor([True, False, True], device=t.device)],
        lambda t: t.index_select(1, torch.tensor([4, 1], device=t.device)),
        lambda t: t[0].expand(2, 5, 128),
        lambda t: t[:, 1:].reshape(12, 128),
        lambda t: t.new_zeros(4, 128),
        lambda t: t.new_zeros(0),
        torch.zeros_like,
        torch.ones_like,
    ],
)
def test_row_operations_stay_packed_and_exact(stack, operation):
    result = operation(stack)
    assert isinstance(result, NF4Tensor)
    assert torch.equal(result.dequantize(), operation(stack.dequantize()))


def test_empty_tensors_are_packed(weight):
    for empty in (torch.empty_like(weight), weight.new_empty(7, 200)):
        assert_same_bytes(empty, torch.zeros_like(weight))


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t + 1,
        lambda t: t * t,
        lambda t: t.norm(),
        lambda t: torch.full_like(t, 0.3),
        lambda t: torch.einsum("oi,pi->op", t, t),
        lambda t: t > 0,
        lambda t: t.abs().amax(1),
        lambda t: t.t().contiguous(),
        lambda t: t.to(torch.int32),
        lambda t: t[:, [3, 5]],
        lambda t: torch.cat([t, t], 1),
        lambda t: torch.cat([t, t.dequantize()]),
        lambda t: torch.cat([t.flatten(), t.flatten()]),
        lambda t: torch.ones(7, 200, device=t.device).add_(t),
        lambda t: nn.functional.pad(t, (0, 0, 1, 1), value=2.0),
        lambda t: nn.functional.embedding(torch.tensor([[3, 1]], device=t.device), t),
    ],
)
def test_other_maths_is_dense(weight, operation):
    result = operation(weight)
    assert type(result) is torch.Tensor
    assert torch.equal(result, operation(weight.dequantize()))


def test_cat_of_different_layouts_is_not_misread(weight):
    other = to_nf4(weight.dequantize(), block_size=32)
    expected = torch.cat([weight.dequantize(), other.dequantize()])
    assert torch.equal(torch.cat([weight, other]), expected)


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (lambda t: t.mul_(2), "mul_"),
        (lambda t: t.fill_(1), "fill_"),
        (lambda t: t.normal_(), "normal_"),
        (lambda t: torch.add(t, 1, out=t), "add"),
        (lambda t: t.view(14, 100), "view"),
        (lambda t: t.view(torch.int16), "view"),
        (lambda t: t[:, 3], "select"),
        (lambda t: t[:, 10:], "slice"),
        (lambda t: t[:, :10].zero_(), "copy_"),
        (lambda t: t.diagonal(), "diagonal"),
        (lambda t: t.as_strided((2, 2), (1, 1)), "as_strided"),
        (lambda t: t.__setitem__([0, 1], 1.0), "index_(put|fill)_"),
    ],
)
def test_refuses_to_write_to_or_alias_a_temporary(weight, operation, name):
    before = weight.clone()
    with pytest.raises(NotImplementedError, match=rf"{name}.*\.dequantize\(\)"):
        operation(weight)
    assert_same_bytes(weight, before)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda t: t.to(torch.bfloat16), torch.bfloat16),
        (lambda t: t.to(dtype=torch.float16), torch.float16),
        (lambda t: t.to("cpu", torch.float32), torch.float32),
        (lambda t: t.to(torch.ones(1)), torch.float32),
        (lambda t: t.type_as(torch.ones(1)), torch.float32),
        (lambda t: t.type(torch.float32), torch.float32),
        (lambda t: t.float(), torch.float32),
        (lambda t: t.double(), torch.float64),
    ],
)
def test_a_cast_of_a_bare_tensor_is_dense(weight, cast, dtype):
    result = cast(weight)
    assert type(result) is torch.Tensor
    assert result.device == cast(weight.dequantize()).device
    assert torch.equal(result.cpu(), weight.dequantize(torch.float32).to(dtype).cpu())


def test_a_cast_drops_no_argument(weight):
    assert weight.to("meta", torch.float32).is_meta
    assert weight.t().to(torch.float32, memory_format=torch.contiguous_format).is_contiguous()


def cast_data(layer):
    for param in layer.parameters():
        param.data = param.data.to(torch.float16)


@pytest.mark.parametrize("cast", [nn.Module.half, lambda m: m.to(torch.float16), cast_data])
def test_a_cast_of_a_parameter_keeps_the_bytes(cast, device):
    layer = quantize_(nn.Linear(100, 6, device=device))
    before = layer.weight.clone()
    cast(layer)
    assert_same_bytes(layer.weight, before)
    assert isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad
    assert layer(torch.ones(100, device=device).half()).dtype == layer.weight.dtype == torch.half


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reload])
def test_a_parameter_stays_a_parameter(weight, duplicate):
    twin = duplicate(nn.Parameter(weight, requires_grad=False))
    assert isinstance(twin, nn.Parameter)
    twin.zero_()
    assert weight.dequantize().any()


def test_a_parameter_stays_frozen(weight):
    param = nn.Parameter(weight)
    assert not param.requires_grad and not param.requires_grad_().requires_grad
    param.requires_grad = True
    assert not param.requires_grad


def test_dlpack_is_refused(weight):
    with pytest.raises(NotImplementedError, match="DLPack"):
        torch.from_dlpack(weight)


@pytest.mark.parametrize("derive", [lambda w: w, torch.t, nn.Parameter, reload, lambda w: w.data])
def test_no_null_pointer_is_handed_out(weight, derive):
    tensor = derive(weight)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(tensor)
    assert tensor.data_ptr() == 0


@pytest.mark.parametrize("number", [0, 3, -0.5, True])
def test_copy_takes_a_number(weight, number):
    expected = weight.dequantize()
    expected[2:4] = number
    weight[2:4].copy_(number)
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(weight.copy_(number).dequantize(), torch.full_like(expected, number))


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_joining_with_empty_pieces_does_what_dense_tensors_do(join, dim, device):
    shapes = [(0,), (0, 64), (2, 0), (0, 0), (2, 64), (0, 3), (2, 0, 64)]
    for shape, other_shape, order in itertools.product(shapes, shapes, (1, -1)):
        packed = to_nf4(torch.randn(shape, device=device))
        dense = torch.randn(other_shape, device=device)
        for other in (dense, to_nf4(dense)):
            try:
                expected = join([packed.float(), other.float()][::order], dim)
            except (RuntimeError, IndexError):
                with pytest.raises((RuntimeError, IndexError)):
                    join([packed, other][::order], dim)
            else:
                assert torch.equal(join([packed, other][::order], dim).float(), expected)


def test_a_pickled_slice_leaves_its_buffer_behind():
    weight = to_nf4(torch.randn(512, 1024))
    assert len(pickle.dumps(weight[:2])) < 2 * weight.row_format.row_bytes + 1000


def test_a_newer_format_is_refused(weight):
    rebuild, (version, *rest) = weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match="Upgrade shardq"):
        rebuild(version + 1, *rest)


def test_copy_quantizes_dense_values(weight):
    dense = torch.randn(7, 200)
    assert_same_bytes(weight.copy_(dense), to_nf4(dense.bfloat16()))
    weight[2:4] = dense[0]
    weight.t()[64:128, 6] = dense[1, :64]
    dense[2:4], dense[6, 64:128] = dense[0].clone(), dense[1, :64].clone()
    assert_same_bytes(weight, to_nf4(dense.bfloat16()))
    assert torch.equal(dense.copy_(weight), weight.dequantize(torch.float32).cpu())


def test_copy_between_layouts(weight):
    dense = torch.zeros(7, 200, dtype=torch.bfloat16, device=weight.device)
    assert_same_bytes(to_nf4(dense).copy_(weight), weight)
    exact = to_nf4(dense, double_quant=False).copy_(weight)
    assert not exact.double_quant and torch.equal(exact.dequantize(), weight.dequantize())
    with pytest.warns(UserWarning, match="requantizes"):
        other = to_nf4(dense, block_size=32).copy_(weight)
    assert_same_bytes(other, to_nf4(weight.dequantize(), block_size=32))
    with pytest.raises(RuntimeError):
        to_nf4(dense[:, :199]).copy_(weight)


def test_a_failed_copy_changes_nothing(weight):
    before = weight.clone()
    with pytest.raises(ValueError, match="NaN"):
        weight.copy_(torch.full((7, 200), torch.nan))
    assert_same_bytes(weight, before)


def test_merging_requantizes_and_warns(weight):
    param, delta = nn.Parameter(weight, requires_grad=False), torch.randn_like(weight.float())
    expected = to_nf4((weight.float() + delta).bfloat16())
    with pytest.warns(UserWarning, match="merged"):
        param.data += delta
    assert_same_bytes(param, expected)
    with pytest.warns(UserWarning, match="merged"):
        param.data = delta
    assert_same_bytes(param, to_nf4(delta))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "move",
    [
        lambda t: t.cuda(),
        lambda t: t.to("cuda"),
        lambda t: t.to(device="cuda:0"),
        lambda t: t.to(0),
        lambda t: t.pin_memory().to("cuda", non_blocking=True),
        lambda t: nn.ParameterList([nn.Parameter(t, requires_grad=False)]).cuda()[0],
        lambda t: nn.ParameterList([nn.Parameter(t, requires_grad=False)]).to("cuda")[0],
        None,
    ],
)
def test_stays_4_bit_on_the_gpu(move):
    dense = torch.randn(1024, 4096, dtype=torch.bfloat16)
    on_cpu = to_nf4(dense)
    before = torch.cuda.memory_allocated()
    on_gpu = move(on_cpu.clone()) if move else to_nf4(dense.cuda())
    assert on_gpu.is_cuda and on_gpu.packed.is_cuda
    assert (torch.cuda.memory_allocated() - before) * 8 / dense.numel() <= 4.2
    assert_same_bytes(on_gpu.cpu(), on_cpu)
    assert on_gpu.cpu().pin_memory().is_pinned()
