"""Reserved beside allocated GPU memory when batch shapes vary, with expandable segments on and off.

    python -m benchmarks.allocator

The command's step with `--no-pack`, for a Llama-3-8B shape as rank 0 of a simulated world of 8.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.contenders import Load
from benchmarks.report import Report, parser, ratio
from benchmarks.simulated import Command
from benchmarks.workers import Worker
from shardq.finetune.setup import memory


class Varied(Command):
    def peaks(self, load: Load, steps: int) -> dict[str, Any]:
        stepper, random = self.stepper(load), np.random.default_rng(0)
        for _ in range(steps):
            longest = random.integers(load.length // 8, load.length + 1)
            lengths = random.integers(2, longest + 1, load.sequences * self.ranks)
            stepper.train([self.samples([n]) for n in lengths], 1e-5, 1)
        peaks = memory.peaks(self.device)
        return peaks | {"ratio": ratio(peaks.get("reserved_gib"), peaks.get("allocated_gib"))}


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--steps", type=int, default=12)
    cli.add_argument("--timeout", type=float, default=600, help="seconds")
    cli.add_argument("--tiny", action="store_true", help="shrink the model and the rows")
    args = cli.parse_args()
    shape, load = (
        "tiny" if args.tiny else "llama-3-8b",
        Load(4, 32 if args.tiny else 2048, "recompute"),
    )
    report = Report("allocator", args.out)
    maker = "benchmarks.allocator:Varied"
    workers = {
        on: Worker(maker, shape, 8, "--no-pack", expandable=on).ask("peaks", load, args.steps)
        for on in (True, False)
    }
    for on, worker in workers.items():
        with report.attempt(f"expandable segments: {on}"):
            report.add("Peaks", {"expandable segments": on, **worker.answer(args.timeout)})
    report.finish()


if __name__ == "__main__":
    main()
