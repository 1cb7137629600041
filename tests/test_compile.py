"""torch.compile, CUDA graphs and the registered operators."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from shardq import linear_nf4, quantize_, to_nf4
from shardq.kernels import ops, reference
from tests.checks import dense_elements, relative_error, saved_for_backward


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def mlp(device, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(192, 320), nn.SiLU(), nn.Linear(320, 192, bias=False))
    return quantize_(model.to(device, dtype))


def step(model, x):
    model.zero_grad()
    x = x.detach().requires_grad_()
    output, saved = saved_for_backward(lambda: model(x))
    output.float().square().sum().backward()
    return (output, x.grad, *(p.grad for p in model.parameters() if p.requires_grad)), saved


@pytest.mark.slow_on_cpu
def test_one_graph_serves_every_token_count_and_saves_no_dense_weight(device):
    model, backend = mlp(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 17, 90):
        x = torch.randn(2, tokens, 192, device=device, dtype=torch.bfloat16)
        actual, saved = step(compiled, x)
        expected, _ = step(model, x)
        assert dense_elements(saved) <= 2 * tokens * 320 < 192 * 320
        for ours, eager in zip(actual, expected, strict=True):
            assert relative_error(ours, eager) < 1e-2
    assert backend.frame_count == 1


def under_autocast(x, weight):
    with torch.autocast(x.device.type, torch.bfloat16):
        return nn.functional.linear(x, weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: linear_nf4(x, w),
        lambda x, w: linear_nf4(x.bfloat16(), w),
        lambda x, w: x @ w.t(),
        lambda x, w: torch.addmm(x[0], x, w),
        lambda x, w: x @ w.dequantize(),
        lambda x, w: x.half() @ w.to(torch.float16),
        lambda x, w: x @ w[3:].T,
        under_autocast,
    ],
)
def test_other_spellings_compile(function, device):
    weight = to_nf4(torch.randn(64, 64, device=device))
    x = torch.randn(5, 64, device=device, requires_grad=True)
    results = []
    for version in (torch.compile(function, fullgraph=True, backend="aot_eager"), function):
        output = version(x, weight)
        results.append((output, *torch.autograd.grad(output.sum(), x)))
    for ours, eager in zip(*results, strict=True):
        assert ours.dtype == eager.dtype and relative_error(ours, eager) < 1e-2


def test_tracers_see_the_operators_and_leave_no_fake_tables(device):
    weight, x = to_nf4(torch.randn(8, 64, device=device)), torch.randn(2, 64, device=device)

    class Closure(nn.Module):
        def forward(self, x):
            return x @ weight.dequantize().T

    expected = Closure()(x)
    reference._tables.cache_clear()
    exported = torch.export.export(Closure(), (x + 1,), strict=False).module()
    for version in (Closure(), exported):
        torch.testing.assert_close(version(x), expected)


@pytest.mark.parametrize("double_quant", [False, True])
def test_opcheck(double_quant, device):
    dense = torch.randn(24, 100, device=device, dtype=torch.bfloat16)
    packed, layout = to_nf4(dense, double_quant=double_quant).packed, (100, 64, 256, double_quant)
    cases = [
        (ops.quantize_op, (dense, *layout, True)),
        (ops.dequantize_op, (packed, *layout, torch.float16)),
        (ops.linear_op, (dense[:5], packed, dense[:, 0].contiguous(), *layout, False)),
        (ops.linear_op, (dense[:5, :24], packed, None, *layout, True)),
    ]
    for operator, args in cases:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 100, 600])
def test_cuda_graph_capture(tokens):
    model = mlp("cuda").requires_grad_(False)
    x = torch.randn(tokens, 192, device="cuda", dtype=torch.bfloat16)
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    x.normal_()
    graph.replay()
    assert torch.equal(output, model(x))


@pytest.mark.gpu
def test_compiled_memory_stays_under_the_dense_weights():
    layers = [nn.Linear(2048, 2048, device="cuda", dtype=torch.bfloat16) for _ in range(6)]
    compiled = torch.compile(quantize_(nn.Sequential(*layers)), fullgraph=True)
    x = torch.randn(300, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    compiled(x).sum().backward()
    before = torch.cuda.memory_allocated()
    output = compiled(x)
    assert output.requires_grad and torch.cuda.memory_allocated() - before < 2048 * 2048 * 2


@pytest.mark.filterwarnings("error:NF4Tensor does not implement")
def test_cached_graphs_tell_formats_of_one_size_apart(device):
    dense, x = torch.randn(8, 64, device=device), torch.randn(3, 64, device=device)
    weights = [to_nf4(dense, block_size) for block_size in (32, 64)]
    assert weights[0].packed.shape == weights[1].packed.shape
    for weight in weights:
        torch.compiler.reset()
        compiled = torch.compile(lambda x, weight: nn.functional.linear(x, weight), fullgraph=True)
        torch.testing.assert_close(compiled(x, weight), nn.functional.linear(x, weight))
