"""The training step's kernels compile for cards that are not at hand, within their memory."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def compile_all(capability, report=lambda compiled: None):
    """Call each kernel at Llama-3-8B's widths, with a compilation in place of its launch."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from shardq.format import RowFormat
    from shardq.kernels.step.reference import HeadNorms
    from shardq.kernels.triton import launch, step

    def compile_only(function, *args, grid, warmup, **keywords):
        values = dict(zip(function.arg_names, args, strict=False)) | keywords
        constants = {p.name: values.pop(p.name) for p in function.params if p.is_constexpr}
        types = {
            name: "constexpr" if name in constants else mangle_type(values.pop(name))
            for name in function.arg_names
        }
        pointers = [index for index, kind in enumerate(types.values()) if kind[0] == "*"]
        aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        source = ASTSource(function, types, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), values)
        assert compiled.metadata.shared <= SHARED_KIB[capability] << 10, (function, constants)
        report(compiled)
        return compiled

    JITFunction.run, launch.DIRECT_LAUNCH = compile_only, False
    product = sys.modules[step.int8_product.__module__]
    product.tile_for = lambda _: product.TILES[SHARED_KIB[capability] > 200]
    half, fmt = torch.bfloat16, RowFormat(4096)
    packed = torch.zeros(1024, fmt.row_bytes, dtype=torch.uint8)
    dense, peaks = torch.zeros(1024, 4096, dtype=half), torch.ones(4096)
    codes = dense.to(torch.int8)
    step.decode_merged(packed, fmt, torch.zeros(16, 4096), torch.zeros(1024, 16), 2.0, dense)
    for transposed in (False, True):
        step.decode_to_int8(packed, fmt, half, transposed, peaks, codes)
    step.measure_weight(packed, fmt, half, True, peaks)
    for width in (4096, 28672):
        step.round_to_int8(torch.zeros(1, width, dtype=half))
    thin = (dense[:, :48].contiguous(),) * 2
    step.int8_product(codes, peaks, codes, peaks, thin, dense[:, :1024].contiguous())
    step.gate_backward(dense, step.gate_forward(dense, "silu"), "gelu_tanh")
    shares = torch.zeros(1024, 1, dtype=half)
    step.weighted_gate_backward(
        dense, shares, step.weighted_gate_forward(dense, shares, "silu"), "silu"
    )
    joined, angles = torch.zeros(1, 2, 6144, dtype=half), torch.zeros(2, 1, 2, 128, dtype=half)
    heads = step.heads_forward(joined, *angles, (32, 8), None)
    step.heads_backward(heads, *angles, joined, HeadNorms(dense[0], dense[0], 1e-6, 0.0))
    step.norm_backward(dense, dense[0], (1e-6, 1.0), dense, dense)
    step.norm_forward(dense, dense[0], (1e-6, 1.0), dense)
    logits = torch.zeros(1, 128256, dtype=half)
    step.log_softmax_at(logits, torch.zeros(1, dtype=torch.int64), 1.0, None, True)


@pytest.mark.parametrize(
    "capability", [pytest.param(c, marks=() if c == 89 else pytest.mark.slow) for c in SHARED_KIB]
)
def test_kernels_compile(capability):
    # A process of its own, since this one may have defined the kernels for the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = f"from tests.test_step_targets import compile_all; compile_all({capability})"
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
