"""The Triton kernels against the reference: on the GPU, or in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from shardq import to_nf4
from shardq.format import SERVED, RowFormat
from shardq.kernels import ops, reference
from shardq.tensor import linear
from tests.checks import relative_error, slow_on_cpu

triton = pytest.importorskip("triton")

from shardq.kernels import triton as kernels  # noqa: E402
from shardq.kernels.triton import matmul as fused  # noqa: E402
from shardq.kernels.triton.launch import Kernel, allocator  # noqa: E402
from shardq.kernels.triton.matmul import Matmul  # noqa: E402
from shardq.kernels.triton.tiles import Tile, card_of  # noqa: E402

# The interpreter does not round to bfloat16 as hardware does.
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
FORMATS = [
    RowFormat(1024),
    RowFormat(576, search=False),
    RowFormat(1100, 64, 4),
    RowFormat(77, 16, 2),
    RowFormat(1, 32),
    RowFormat(1000, 256, 3),
    RowFormat(700, 64, double_quant=False, search=False),
    RowFormat(4100, 4096, double_quant=False),
]


def name(fmt):
    return "-".join(map(str, astuple(fmt)))


def awkward(rows, columns, dtype):
    weight = torch.randn(rows, columns) * 2.0 ** torch.randint(-12, 8, (rows, 1))
    weight[1] = 0
    weight[2, ::300] = torch.finfo(dtype).max
    weight[3] *= 2.0 ** -(torch.arange(columns) // 16 % 40)
    weight[4] = torch.finfo(dtype).smallest_normal / 4
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    "fmt", [slow_on_cpu(fmt) if fmt.block_size > 64 else fmt for fmt in FORMATS], ids=name
)
def test_same_bytes_and_values_as_the_reference(fmt, dtype, device):
    weight = awkward(11, fmt.columns, dtype)
    packed = reference.quantize(weight, fmt)
    assert torch.equal(kernels.quantize(weight.to(device), fmt).cpu(), packed)
    assert torch.equal(kernels.quantize(weight.to(device)[3:4], fmt).cpu(), packed[3:4])
    expected = reference.dequantize(packed, fmt, dtype).view(torch.uint8)
    for _ in range(2):  # the second call takes the direct launch
        decoded = kernels.dequantize(packed.to(device), fmt, dtype)
        assert torch.equal(decoded.cpu().view(torch.uint8), expected)


@pytest.mark.parametrize("value", [torch.nan, slow_on_cpu(torch.inf), slow_on_cpu(-torch.inf)])
def test_quantize_reports_non_finite_values(value, device):
    weight = torch.randn(40, 1024, device=device)
    weight[39, 5] = value
    assert kernels.quantize(weight, FORMATS[0]) is None


def product_error(multiply, fmt, rows, tokens, dtype, device, bias=True):
    weight = torch.randn(rows, fmt.columns, device=device).mul(0.05).to(dtype)
    weight[rows // 2, : fmt.block_size] = 0
    packed = ops.quantize(weight, fmt)
    x = torch.randn(tokens, fmt.columns, device=device).to(dtype)
    bias = torch.randn(rows, device=device).mul(0.05).to(dtype) if bias else None
    output = multiply(x, packed, bias)
    assert torch.equal(output, multiply(x, packed, bias))
    exact = x.double() @ reference.dequantize(packed, fmt, torch.float32).double().T
    return relative_error(output, exact if bias is None else exact + bias) / torch.finfo(dtype).eps


TILES = [
    Tile(narrow=True, tokens=1, rows=16, depth=128, splits=1, warps=4, stages=2),
    Tile(narrow=True, tokens=8, rows=16, depth=256, splits=1, warps=4, stages=2),
    Tile(narrow=False, tokens=32, rows=64, depth=256, splits=2, warps=4, stages=3),
    Tile(narrow=False, tokens=8, rows=64, depth=128, splits=1, warps=4, stages=3),
]


def is_quick_to_interpret(fmt, tile):
    """Short rows meet every tile. One kind of long row meets the tiles that take fewest turns."""
    return fmt.columns < 100 or (fmt.columns == 1100 and tile.depth == 256)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("fmt", "tile"),
    [
        (fmt, tile) if is_quick_to_interpret(fmt, tile) else slow_on_cpu(fmt, tile)
        for fmt in FORMATS
        for tile in TILES
        if fmt.block_size > 16 or not tile.narrow
    ],
    ids=lambda value: "-".join(map(str, value if type(value) is Tile else astuple(value))),
)
def test_fused_matmul_matches_float64(fmt, tile, dtype, device):
    matmul = Matmul(tile, card_of(device), fmt, 19, True, dtype, device)
    tokens = min(tile.tokens + 1, 9)
    assert product_error(matmul.bind((tokens, fmt.columns)), fmt, 19, tokens, dtype, device) < 0.7


@pytest.fixture
def through_triton(monkeypatch):
    """Layers take the GPU's path on any device, and keep no choice that a test brought about."""
    monkeypatch.setattr(ops, "_kernels", lambda device: kernels)
    monkeypatch.setattr(ops, "_can_fuse", lambda device, dtype: dtype == torch.float16)
    monkeypatch.setattr(fused, "_failures", [])
    caches = (linear._plan_for, ops.product_for, fused._plan)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_decodes_into_its_products_operand(leading, transposed, device, through_triton):
    weight = to_nf4(torch.randn(5, 70, device=device))
    weight = weight.T if transposed else weight
    x = torch.randn(*leading, weight.shape[1], device=device, requires_grad=True)
    results = []
    for each in (weight, weight.dequantize()):
        output = F.linear(x, each)
        results.append((output, *torch.autograd.grad(output.square().sum(), x)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("stage", ["compiling", "loading"])
@pytest.mark.usefixtures("fallback_allowed")
def test_a_fused_kernel_that_does_not_build_gives_way(stage, device, through_triton, monkeypatch):
    compile_kernel = Kernel.compile

    def fail_if_wide(kernel, *dtypes, load=False):
        if kernel.function is fused.wide_kernel and (load or stage == "compiling"):
            raise RuntimeError("PassManager::run failed")
        compile_kernel(kernel, *dtypes, load=load)

    monkeypatch.setattr(Kernel, "compile", fail_if_wide)
    like = {"device": device, "dtype": torch.float16}
    with pytest.warns(UserWarning, match="cannot build a fused.*PassManager") as caught:
        for rows, tokens in ((8, 40), (8, 41), (24, 40)):
            weight, x = to_nf4(torch.randn(rows, 64, **like)), torch.randn(tokens, 64, **like)
            assert torch.equal(F.linear(x, weight), F.linear(x, weight.dequantize()))
    assert sum("fused" in str(warning.message) for warning in caught) == 1
    assert kernels.fused_linear((1, 64), RowFormat(64), 8, False, torch.float16, device)


WITHOUT_A_COMPILER = """
import warnings, torch
from shardq.kernels import ops

torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda device=None: (9, 0)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    ops.warm_up(torch.device("cuda", 0))
    print(ops.backend("cuda:0"), ops.backend("cuda:1"))
print(*(warning.message for warning in caught))
"""


@pytest.mark.usefixtures("fallback_allowed")
def test_plain_torch_serves_where_triton_has_no_c_compiler(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= dict.fromkeys(("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"), str(tmp_path))
    environment |= {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.startswith("torch torch\n")
    assert output.count("Triton cannot run here") == 1 and "Failed to find C compiler" in output


def test_a_cached_driver_module_does_not_stand_in_for_a_compiler(monkeypatch, tmp_path):
    """Triton 3.6 builds a launcher for each new kernel too; later releases share one."""
    driver = SimpleNamespace(active=SimpleNamespace(utils=SimpleNamespace()))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with pytest.raises(RuntimeError, match="C compiler"):
        kernels.check_toolchain()
    driver.active.utils.launch = print
    kernels.check_toolchain()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "fmt", "dtype"),
    [
        (1024, RowFormat(1024), torch.bfloat16),
        (4100, RowFormat(4096, double_quant=False), torch.float16),
        (8192, RowFormat(28672), torch.bfloat16),
        (1001, RowFormat(333), torch.bfloat16),
    ],
)
def test_no_token_count_compiles_anything_after_the_first(rows, fmt, dtype, device, monkeypatch):
    def multiply(x, packed, bias):
        return ops.linear(x, packed, fmt, bias, False)

    assert product_error(multiply, fmt, rows, 1, dtype, device, bias=rows % 2) < 0.7
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **k: compiled.append(k)
    )
    for tokens in (2, 8, 9, 16, 17, 33, 64, 100, 128, 129, 256, 300):
        assert product_error(multiply, fmt, rows, tokens, dtype, device, bias=rows % 2) < 0.7
    assert not compiled


@pytest.mark.gpu
@pytest.mark.parametrize("table", ["nf4", *SERVED])
@pytest.mark.parametrize("shape", [(4096, 4096), (24576, 4096)])
def test_every_tile_of_a_real_layer_for_every_table(table, shape, device):
    like = {"device": device, "dtype": torch.bfloat16}
    weight = to_nf4(0.02 * torch.randn(shape, **like), table=table)
    dense = weight.dequantize(torch.float32)
    for tokens in (1, 7, 13, 31, 33, 127, 129, 256):
        x = torch.randn(tokens, shape[1], **like)
        assert relative_error(F.linear(x, weight), x.float() @ dense.T) < 0.006


@pytest.mark.gpu
def test_small_batches_and_dequantize_make_no_dense_temporary(device):
    weight = to_nf4(torch.randn(4096, 4096, device=device, dtype=torch.bfloat16))
    x = torch.randn(8, 4096, device=device, dtype=torch.bfloat16)
    for call, limit in ((lambda: F.linear(x, weight), 2 << 20), (weight.dequantize, 32 << 20)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        assert torch.cuda.max_memory_allocated() - before <= limit


@pytest.mark.gpu
def test_unaligned_and_strided_arguments(device):
    weight = to_nf4(torch.randn(128, 256, device=device, dtype=torch.bfloat16))
    x = torch.randn(2049, device=device, dtype=torch.bfloat16)
    for view in (x[1:].view(8, 256), x[:2048].view(256, 8).T):
        expected = F.linear(view.double(), weight[::2].dequantize(torch.float64), x[1:65].double())
        assert relative_error(F.linear(view, weight[::2], x[1:65]), expected) < 1e-2


@pytest.mark.gpu
def test_runs_on_the_current_stream(device):
    weight = to_nf4(torch.randn(128, 256, device=device, dtype=torch.bfloat16))
    ones = torch.ones(4, 256, device=device, dtype=torch.bfloat16)
    expected, x = F.linear(ones, weight), torch.zeros_like(ones)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        output = F.linear(x.add_(1), weight)
    torch.cuda.synchronize()
    assert torch.equal(output, expected)


@pytest.mark.gpu
def test_past_2_to_the_31_elements(device):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    weight = torch.randn(2**19 + 3, 4096, device=device, dtype=torch.bfloat16)
    packed = to_nf4(weight)
    for rows in (slice(0, 4), slice(2**19 - 2, None)):
        expected = reference.quantize(weight[rows].cpu(), packed.row_format)
        assert torch.equal(packed.packed[rows].cpu(), expected)
    del weight
    decoded = packed.dequantize()
    for ours, rows in zip(decoded.split(2**16), packed.packed.split(2**16), strict=True):
        assert torch.equal(ours, reference.dequantize(rows, packed.row_format, torch.bfloat16))


@pytest.mark.gpu
def test_quantizing_during_a_warm_up(device):
    weight = torch.randn(8, 192)
    ops.warm_up(device)
    assert torch.equal(to_nf4(weight.to(device)).packed.cpu(), to_nf4(weight).packed)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 5)])
def test_allocator_matches_torch_empty(shape, device):
    new = allocator(shape, torch.float16, device)
    ours, other, theirs = new(), new(), torch.empty(shape, dtype=torch.float16, device=device)
    assert ours.data_ptr() != other.data_ptr()
    for field in ("shape", "dtype", "device"):
        assert getattr(ours, field) == getattr(theirs, field)
    assert ours.stride() == theirs.stride()


@pytest.mark.gpu
def test_the_gpu_uses_triton(device):
    assert ops.backend(device) == "triton"
