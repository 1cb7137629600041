"""The fine-tuning command's peak memory beside `--plan`.

    python -m benchmarks.finetune   # needs a GPU of 80 GB

Each case is rank 0 of a simulated world, with random weights, in a process of its own. Cases that
fit on the card together run together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from benchmarks import models
from benchmarks.contenders import GIB, Load
from benchmarks.report import Report, parser, ratio
from benchmarks.simulated import options_for
from benchmarks.workers import Worker
from shardq.finetune.setup.plan import Plan, Planner


class Case(NamedTuple):
    shape: str
    ranks: int
    load: Load
    flags: str = ""

    def start(self) -> Worker:
        return Worker("benchmarks.simulated:Command", self.shape, self.ranks, self.flags)

    def plan(self) -> Plan:
        options = options_for(self.load, self.ranks, self.flags)
        return Planner(models.config_of(self.shape), options, self.ranks).plan()


_SMALL_ADAPTER = "--expert-rank 4 --optimizer adamw-8bit"
CASES = {
    "405b": Case("llama-3.1-405b", 8, Load(2, 2048, "offload")),
    "70b": Case("llama-2-70b", 2, Load(1, 2048, "offload")),
    "8b": Case("llama-3-8b", 8, Load(4, 2048, "recompute")),
    "8b-kept": Case("llama-3-8b", 8, Load(1, 2048, "keep")),
    "qwen3-4b": Case("qwen3-4b", 1, Load(1, 4096, "keep")),
    "qwen2.5-14b": Case("qwen2.5-14b", 4, Load(3, 1024, "recompute")),
    "mistral-24b": Case("mistral-24b", 2, Load(1, 8192, "offload")),
    "qwen3-30b-a3b": Case("qwen3-30b-a3b", 1, Load(1, 4096, "recompute"), _SMALL_ADAPTER),
    "gpt-oss-120b": Case("gpt-oss-120b", 1, Load(1, 2048, "offload"), _SMALL_ADAPTER),
    "deepseek-v3": Case("deepseek-v3", 8, Load(1, 2048, "offload"), _SMALL_ADAPTER),
}


def _waves(needs: dict[str, float], room: float) -> list[list[str]]:
    waves: list[list[str]] = []
    for name, need in needs.items():
        fitting = (wave for wave in waves if need + sum(map(needs.__getitem__, wave)) <= room)
        if (wave := next(fitting, None)) is None:
            waves.append(wave := [])
        wave.append(name)
    return waves


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cli.add_argument("--timeout", type=float, default=600, help="seconds for a case")
    args = cli.parse_args()
    report = Report("finetune", args.out)
    plans = {name: CASES[name].plan().peak / GIB for name in args.cases}
    needs = {name: 1.1 * peak + 1.5 for name, peak in plans.items()}
    for wave in _waves(needs, torch.cuda.mem_get_info()[0] / GIB):
        workers = {name: CASES[name].start() for name in wave}
        for name, worker in workers.items():
            worker.ask("measure", CASES[name].load, 1, 1)
        for name, worker in workers.items():
            with report.attempt(name):
                facts = worker.answer(args.timeout)
                row = {"case": name, "allocated GiB": facts["GiB"]}
                row |= {"reserved GiB": facts["reserved GiB"], "planned GiB": plans[name]}
                report.add("Peak", row | {"planned / allocated": ratio(plans[name], facts["GiB"])})
            worker.stop()
    report.finish()


if __name__ == "__main__":
    main()
