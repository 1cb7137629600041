"""The kernels compile for cards that are not at hand, within their shared memory."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
SHARED_BYTES |= {100: 227 << 10, 103: 227 << 10, 120: 99 << 10}


def compile_for(capability, kernel, pointers):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types = [f"*{name}" for name in pointers.split()] + ["i32"]
    types += ["constexpr"] * len(kernel.constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers.split()))}
    signature = dict(zip(kernel.function.arg_names, types, strict=True))
    source = ASTSource(kernel.function, signature, kernel.constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), kernel.options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES[capability], kernel.constants


def compile_matmuls(capability, dtype, name, fmt, only_wide=False):
    import torch

    from shardq.kernels.triton.matmul import Matmul
    from shardq.kernels.triton.tiles import card_with, tiles_for

    card = card_with(108, capability // 10)
    for _, tile in tiles_for(card, 4096, fmt):
        if not (only_wide and tile.narrow):
            matmul = Matmul(tile, card, fmt, 4096, True, dtype, torch.device("cpu"))
            result = "fp32" if tile.splits > 1 else name
            compile_for(capability, matmul.multiply, f"{name} u8 i32 {name} {result}")
            compile_for(capability, matmul.add, f"fp32 {name} {name}")


def compile_all(capability):
    import torch

    from shardq.format import RowFormat
    from shardq.kernels.triton.dequantize import kernel_for
    from shardq.kernels.triton.quantize import kernels_for

    cpu = torch.device("cpu")
    cases = [
        (torch.bfloat16, "bf16", RowFormat(4096)),
        (torch.float16, "fp16", RowFormat(1100, 32, double_quant=False)),
    ]
    for dtype, name, fmt in cases:
        codes, scales = kernels_for(fmt, dtype, cpu, False)
        compile_for(capability, codes, f"{name} i32 i32 u8 i32 i32")
        compile_for(capability, scales, "i32 u8 i32")
        compile_for(capability, kernel_for(fmt, dtype, cpu, False), f"u8 fp32 {name}")
        if capability >= 80:  # Before that, every product goes to cuBLAS.
            compile_matmuls(capability, dtype, name, fmt)


def compile_wide(capability, block_sizes):
    import torch

    from shardq.format import RowFormat

    for block_size in block_sizes:
        for double_quant in (True, False):
            fmt = RowFormat(4096, block_size, double_quant=double_quant)
            compile_matmuls(capability, torch.bfloat16, "bf16", fmt, only_wide=True)


def run_apart(call):
    # A process of its own, since this one may have defined the kernels for the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"from tests import test_targets; test_targets.{call}"
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=() if c == 90 else pytest.mark.slow) for c in SHARED_BYTES],
)
def test_kernels_compile(capability):
    run_apart(f"compile_all({capability})")


@pytest.mark.slow_on_cpu
def test_the_wide_matmul_compiles_for_tensor_memory():
    run_apart("compile_wide(100, [32])")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 100, 103, 120])
def test_the_wide_matmul_compiles_for_every_kind_of_scale(capability):
    run_apart(f"compile_wide({capability}, [16, 32, 64, 512])")
