"""Every kernel compiles for cards that are not at hand: within their shared memory, with no spills,
and with vector loads. `tests/targets/calls.py` says how to add one."""

import os
import re
import subprocess
import sys

import pytest

from tests.targets.cards import SHARED_KIB

pytest.importorskip("triton")


def run_apart(*arguments):
    # This process may have defined the kernels for the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)


def assert_no_faults(*arguments):
    result = run_apart("-m", "tests.targets.compiler", *arguments)
    assert result.returncode == 0, result.stderr


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "arguments",
    ["89", "90", *(pytest.param(f"{c} --sweeps", marks=pytest.mark.slow) for c in SHARED_KIB)],
)
def test_every_kernel_compiles_well(arguments):
    assert_no_faults(*arguments.split())


@pytest.mark.slow_on_cpu
def test_the_wide_matmul_compiles_for_tensor_memory():
    assert_no_faults(100, "wide_matmuls_of_blocks_of_32")


POOR_KERNELS = """
import torch
from shardq.kernels.triton.step.int8_product import Tile, int8_product
from tests.targets import calls, compiler

codes, peaks = calls.empty(256, 256, dtype=torch.int8), torch.empty(256)
operands = codes, peaks, codes, peaks, None, calls.empty(256, 256)
calls.CALLS.clear()

@calls.compiled()
def descriptors():
    int8_product(*operands, Tile(32, 32, 32, 4, 2, descriptors=True))

@calls.compiled()
def large_tile():
    int8_product(*operands, Tile(128, 256, 64, 4, 6, descriptors=False))

compiler.main()
"""


def test_poor_and_forgotten_kernels_are_found():
    result = run_apart("-c", POOR_KERNELS, 89)
    assert result.returncode == 1
    assert re.search("descriptors: product_kernel has unvectorised loads: .* x 1 B", result.stderr)
    assert "large_tile: product_kernel spills" in result.stderr
    assert "large_tile: product_kernel needs" in result.stderr
    forgotten = re.findall(r"No function of calls.py launches (\w+)", result.stderr)
    assert "gate_kernel" in forgotten and not {"product_kernel", "decode_tile"} & set(forgotten)
