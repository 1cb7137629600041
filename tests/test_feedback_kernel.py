"""The Triton kernel that rounds a tile of inputs gives what plain torch gives."""

import os
import subprocess
import sys

import pytest
import torch

from shardq.kernels import feedback

pytest.importorskip("triton")


@pytest.mark.parametrize(("count", "outputs"), [(64, 40), (5, 32), (1, 3)])
def test_matches_the_reference(count, outputs, device):
    from shardq.kernels.triton.feedback import round_tile

    weights, scales = torch.randn(2, count, outputs, device=device)
    scales = (scales + 2 * scales.sign()) * (torch.arange(outputs, device=device) != 1)
    carry = (torch.randn(count, count + 1, device=device) / 8).triu()[:, :count]
    results = []
    for function in (round_tile, feedback.round_tile):
        errors, codes = weights.clone(), torch.empty_like(weights, dtype=torch.uint8)
        function(weights + 0.1, errors, scales, carry, codes, feedback.levels(device))
        results.append((codes, errors))
    torch.testing.assert_close(*results)


def compile_for_cards():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from shardq.kernels.triton.feedback import plan

    kernel = plan(14336, feedback.TILE, torch.device("cpu"))
    types = dict.fromkeys(kernel.function.arg_names, "*fp32") | {"codes": "*u8", "count": "i32"}
    types |= dict.fromkeys(kernel.constants, "constexpr")
    for capability in (75, 90, 120):
        source = ASTSource(kernel.function, types, kernel.constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), kernel.options)
        assert compiled.metadata.shared <= 48 << 10


@pytest.mark.slow
def test_compiles_for_cards_that_are_not_at_hand():
    # A process of its own, since this one may have defined the kernel for the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = "from tests.test_feedback_kernel import compile_for_cards; compile_for_cards()"
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
