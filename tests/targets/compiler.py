"""Compiling kernels for a card that is not at hand, and finding what would make them slow.

    python -m tests.targets.compiler 89             # the functions of calls.py, for sm_89
    python -m tests.targets.compiler 89 --sweeps    # and those marked as sweeps
    python -m tests.targets.compiler 90 gate norm   # only these

It needs a process of its own, since it turns every launch into a compilation.
"""

import argparse
import ast
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import shardq.kernels.triton
from shardq.kernels.triton import launch, tiles
from tests.targets import calls
from tests.targets.cards import SHARED_KIB


def compile_launches(capability):
    """From now on a launch only compiles. Returns the dict that collects the results."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    tiles.CPU_CARD = tiles.card_with(108, capability // 10, SHARED_KIB[capability] << 10)
    run, results = JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **keywords):
        compiled = run(function, *args, grid=grid, warmup=True, **keywords)
        results[compiled.hash] = function, compiled
        return compiled

    JITFunction.run, launch.DIRECT_LAUNCH = compile_only, False
    launch.Kernel._compiled_launch = lambda kernel, *_: kernel._launch_through_triton
    return results


def resources(compiled):
    """A thread's registers, and the instructions that spill some to local memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()

        def dump(option):
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.check_output(command, text=True)

        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump("-res-usage")).groups()
        # Disassembling is slow, but a stack may be reserved and never used.
        return int(registers), len(re.findall(r"\bSTL\b", dump("-sass"))) if int(stack) else 0


def load_widths(compiled):
    """How many instructions read each number of bytes from global memory."""
    ptx, widths = compiled.asm["ptx"], Counter()
    for lanes, bits in re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx):
        if lanes or bits != "64":  # A lone 64-bit value is an index, not data.
            widths[int(lanes or 1) * int(bits) // 8] += 1
    for size in re.findall(r"\bcp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)", ptx):
        widths[int(size, 0)] += 1
    widths[128] += len(re.findall(r"\bcp\.async\.bulk\.tensor\.\dd\.shared", ptx))
    return +widths


def faults_of(compiled, call):
    shared, limit = compiled.metadata.shared, SHARED_KIB[compiled.metadata.target.arch] << 10
    (registers, spills), widths = resources(compiled), load_widths(compiled)
    loads = ", ".join(f"{count} x {width} B" for width, count in sorted(widths.items()))
    print(f"  {compiled.name}: {registers} registers, {shared} B shared, loads of {loads or 0}")
    if shared > limit:
        yield f"needs {shared} bytes of shared memory, of {limit}"
    if spills:
        yield f"spills registers, in {spills} stores"
    if compiled.name in call.gathers:
        del widths[4]
    # Single scales and biases are rightly narrow, but are few beside the data.
    read = Counter({width: width * count for width, count in widths.items()})
    vectors = sum(size for width, size in read.items() if width >= 16)
    if call.aligned and (vectors < read.total() / 2 or read[1] + read[2] > read.total() / 10):
        yield f"has unvectorised loads: {loads}"


def kernels():
    """The package's Triton functions that no other one calls."""
    package, functions = shardq.kernels.triton, set()
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            while isinstance(value, triton.KernelInterface) and type(value) is not JITFunction:
                value = value.fn  # under `autotune` or `heuristics`
            if type(value) is JITFunction and value.fn.__module__.startswith(package.__name__):
                functions.add(value)
    called = {
        id(function.fn.__globals__.get(node.id))
        for function in functions
        for node in ast.walk(ast.parse(function.src))
        if isinstance(node, ast.Name)
    }
    return {function for function in functions if id(function) not in called}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_KIB)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--sweeps", action="store_true")
    args = parser.parse_args()
    names = args.names or [n for n, call in calls.CALLS.items() if args.sweeps or not call.sweep]
    served = [name for name in names if calls.CALLS[name].oldest <= args.capability]
    results, uncovered, faults = compile_launches(args.capability), kernels(), []
    for name in served:
        print(name)
        calls.CALLS[name].function()
        for function, compiled in results.values():
            uncovered.discard(function)
            found = faults_of(compiled, calls.CALLS[name])
            faults += [f"{name}: {compiled.name} {fault}" for fault in found]
        results.clear()
    if not args.names and served == names:
        faults += [f"No function of calls.py launches {kernel.fn.__name__}" for kernel in uncovered]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
