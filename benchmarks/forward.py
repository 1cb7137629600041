"""A frozen linear layer in bf16: small batches forward, and larger ones forward and backward.

Cases: `grid` is square weights, `llama` the other layer shapes of Llama-3 8B and 70B. `sweep` goes
through the token counts between their cells, for every table, at the shapes that generation joins.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.weights import LIBRARIES, frozen_linear, random_weight, stored_bytes
from shardq import to_nf4
from shardq.format import SERVED

SHAPES = {
    "grid": [(size, size) for size in (1024, 2048, 4096, 8192)],
    "llama": [
        (1024, 4096),
        (14336, 4096),
        (4096, 14336),
        (1024, 8192),
        (28672, 8192),
        (8192, 28672),
    ],
}
# Of Llama-3-8B and Qwen3-8B: queries, keys and values; the output; gate and up; down.
JOINED = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (24576, 4096), (4096, 12288)]
SWEPT = (1, 2, 4, 8, 9, 16, 24, 32, 33, 48, 64, 96, 128, 129, 192, 256, 512)
CLOCKS = {"call": "time per call", "device": "device time"}
# Quantization alone gives about 0.09. Much more means that a kernel is wrong, however fast.
MAX_ERROR = 0.15
# Calls between synchronizes when, as in training, the host runs ahead of the GPU.
QUEUED = 32
Cell = dict[str, dict[str, Any]]


@torch.no_grad()
def measure_shape(
    report: Report, libraries: list[str], weight: torch.Tensor, batches: list[int]
) -> dict[int, Cell]:
    name = " x ".join(map(str, weight.shape))
    layers = {}
    for library in libraries:
        with report.attempt(f"{library}, {name}"):
            copies = timing.copies_past_cache(stored_bytes(library, weight))
            layers[library] = [frozen_linear(library, weight) for _ in range(copies)]
    cells = {}
    for batch in batches:
        x = torch.randn(batch, weight.shape[1], dtype=weight.dtype, device=weight.device)
        expected = (x @ weight.T).float()
        cell: Cell = {}
        for library, copies in layers.items():
            with report.attempt(f"{library}, {name}, batch {batch}"):
                error = float((copies[0](x) - expected).norm() / expected.norm())
                if not error < MAX_ERROR:
                    raise ValueError(f"the output is off by {error:.3f} of its norm")
                cell[library] = {"peak": timing.peak_memory(partial(copies[0], x)), "device": []}
                cell[library]["device"] = timing.device_times([partial(c, x) for c in copies])
        calls = {library: partial(layers[library][0], x) for library in cell}
        for library, times in timing.interleaved_wall_times(calls, 12, 10, warmup=2).items():
            cell[library]["call"] = times
        cells[batch] = cell
    return cells


def with_speeds(medians: dict[str, float | None]) -> dict[str, float | None]:
    """Times, followed by how many times as fast as each other library shardq is."""
    peers = [library for library in medians if library != "shardq"]
    return medians | {f"vs {p}": ratio(medians[p], medians.get("shardq")) for p in peers}


def tabulate(report: Report, case: str, shape: tuple[int, int], batch: int, cell: Cell) -> None:
    where = {"weight": f"{shape[0]} x {shape[1]}", "batch": batch}
    for clock, title in CLOCKS.items():
        medians = {library: timing.median(entry[clock]) for library, entry in cell.items()}
        report.add(f"{case}: {title}, us", where | with_speeds(medians))
    peaks = {library: entry["peak"] for library, entry in cell.items()}
    report.add(f"{case}: peak memory of a call, MiB", where | peaks)
    spreads = {
        f"{library} {clock}": timing.spread(entry[clock])
        for clock in CLOCKS
        for library, entry in cell.items()
    }
    report.add(f"{case}: spread, %", where | spreads)


def summarize(report: Report, case: str, cells: list[Cell]) -> None:
    for clock, title in CLOCKS.items():
        columns = defaultdict(list)
        for cell in cells:
            for library, entry in cell.items():
                if entry[clock]:
                    columns[library].append(timing.median(entry[clock]))
        # A mean over fewer cells than its neighbours' would not be comparable.
        whole = {library: times for library, times in columns.items() if len(times) == len(cells)}
        row = with_speeds({name: statistics.geometric_mean(times) for name, times in whole.items()})
        if {"shardq", "bitsandbytes"} <= whole.keys():
            pairs = zip(whole["shardq"], whole["bitsandbytes"], strict=True)
            row["cells lost to bitsandbytes"] = sum(ours > theirs for ours, theirs in pairs)
        report.add("Geometric means, us", {"case": f"{case}: {title}"} | row)


def plot(report: Report, libraries: list[str]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    tables = [report.tables[f"grid: {title}, us"] for title in CLOCKS.values()]
    weights = list(dict.fromkeys(row["weight"] for row in tables[0]))
    figure = Figure(figsize=(3 * len(weights), 5.5), layout="constrained")
    axes = figure.subplots(2, len(weights), sharex=True, sharey="row", squeeze=False)
    for title, table, panels in zip(CLOCKS.values(), tables, axes, strict=True):
        for weight, panel in zip(weights, panels, strict=True):
            for library in libraries:
                rows = [row for row in table if row["weight"] == weight and row.get(library)]
                batches, times = [row["batch"] for row in rows], [row[library] for row in rows]
                panel.loglog(batches, times, "o-", label=library)
            panel.set_xticks(sorted({row["batch"] for row in table}))
            panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            panel.set_title(weight, fontsize=10)
            panel.grid(alpha=0.3)
        panels[0].set_ylabel(f"{title}, \N{MICRO SIGN}s")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel("batch")
    figure.suptitle(f"Linear forward in bf16 on {report.machine['device']} (lower is better)")
    figure.savefig(report.out / "forward.png", dpi=110)


def forward_backward(
    report: Report, libraries: list[str], weight: torch.Tensor, tokens: int
) -> None:
    like = {"dtype": weight.dtype, "device": weight.device}
    x = torch.randn(tokens, weight.shape[1], requires_grad=True, **like)
    upstream = torch.randn(tokens, weight.shape[0], **like)
    calls, peaks = {}, {}
    for library in libraries:
        with report.attempt(f"{library}, forward and backward"):
            layer = frozen_linear(library, weight)
            call = partial(lambda layer: torch.autograd.grad(layer(x), x, upstream), layer)
            call()
            peaks[library], calls[library] = timing.peak_memory(call), call
    shape = " x ".join(map(str, weight.shape))
    for clock, queued, rounds, count in (("time per call", 1, 40, 4), ("queued", QUEUED, 12, 1)):
        runs = {library: partial(timing.repeat, call, queued) for library, call in calls.items()}
        times = timing.interleaved_wall_times(runs, rounds, count)
        for library, samples in times.items():
            row = {
                "clock": clock,
                "library": library,
                "us": timing.median(samples) / queued,
                "spread %": timing.spread(samples),
                **timing.relative(samples, times.get("bf16", [])),
                "peak MiB": peaks[library],
            }
            report.add(f"Forward and backward, {shape}, {tokens} tokens", row)


@torch.no_grad()
def sweep(report: Report, weight: torch.Tensor) -> None:
    """A row for each table, which also shows where fewer tokens take longer than more."""
    clock = timing.device_times if weight.is_cuda else lambda calls: timing.wall_times(calls[0], 2)
    for table in ("bf16", "nf4", *SERVED):
        dense = table == "bf16"
        count = timing.copies_past_cache(stored_bytes(table, weight))
        copies = [weight.clone() if dense else to_nf4(weight, table=table)]
        copies += (copies[0].clone() for _ in range(count - 1))
        times = []
        for tokens in SWEPT:
            x = weight.new_empty(tokens, weight.shape[1]).normal_()
            times.append(timing.median(clock([partial(F.linear, x, each) for each in copies])))
        worst = max(time / min(times[index:]) for index, time in enumerate(times))
        row = {"table": table, **dict(zip(map(str, SWEPT), times, strict=True))}
        row["worst time / that of more tokens"] = worst
        report.add(f"sweep: {len(weight)} x {weight.shape[1]}, us by tokens", row)


def main() -> None:
    cases = [*SHAPES, "sweep", "backward"]
    cli = parser(__doc__)
    cli.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    cli.add_argument("--cases", nargs="+", choices=cases, default=cases)
    cli.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 128])
    cli.add_argument("--tokens", nargs="+", type=int, default=[256, 512, 8192], help="for backward")
    cli.add_argument("--shrink", type=int, default=1, help="divide sizes by this, for a dry run")
    args = cli.parse_args()

    torch.manual_seed(0)
    device, report = default_device(), Report("forward", args.out)
    report.notes.append(
        "Each library is called through its nn.Module. Medians. Time per call includes a "
        "synchronize and reuses one weight; device time replays a CUDA graph over copies that add "
        'up to twice the L2 cache. "vs" is how many times as fast shardq is. Spread is the '
        "interquartile range over the median."
    )
    for case in args.cases:
        if case == "sweep":
            for rows, columns in JOINED:
                with report.attempt(f"sweep, {rows} x {columns}"):
                    sweep(
                        report, random_weight(rows // args.shrink, columns // args.shrink, device)
                    )
            continue
        if case == "backward":
            with report.attempt(case):
                weight = random_weight(14336 // args.shrink, 4096 // args.shrink, device)
                for tokens in args.tokens:
                    forward_backward(report, args.libraries, weight, max(1, tokens // args.shrink))
            continue
        cells = []
        for rows, columns in SHAPES[case]:
            shape = (rows // args.shrink, columns // args.shrink)
            with report.attempt(f"{shape[0]} x {shape[1]}"):
                weight = random_weight(*shape, device)
                measured = measure_shape(report, args.libraries, weight, args.batches)
                for batch, cell in measured.items():
                    tabulate(report, case, shape, batch, cell)
                    cells.append(cell)
        summarize(report, case, cells)
    if "grid" in args.cases:
        with report.attempt("plot"):
            plot(report, args.libraries)
    # Headlines last, where a terminal shows them.
    for title in sorted(report.tables, key=lambda title: ("spread" not in title, ":" not in title)):
        report.tables[title] = report.tables.pop(title)
    report.finish()


if __name__ == "__main__":
    main()
