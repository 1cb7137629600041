"""What --plan prints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardq.finetune.settings.options import Options, check_room
from shardq.finetune.setup.memory import GIB
from shardq.finetune.setup.plan import Planner

_SAMPLING = (
    "Sampling is counted with all replies at once, and all prompts and replies at their longest.\n"
    "With less memory, fewer run at once."
)


def _describe_auto(planner: Planner, options: Options) -> list[str]:
    kept = planner.under(replace(options, activations="keep")).plan()
    return [
        "This is the least that --activations auto needs. It spends what else is free on speed:",
        f"{kept.peak / GIB:.2f} GiB keeps all activations, and more keeps gathered weights.",
    ]


def describe(config: Any, options: Options) -> str:
    ranks = options.plan or 1
    check_room(options)
    planner = Planner(config, options, ranks)
    ours, dense = planner.plan(), planner.plan(packed=False)
    table = {name: (size, dense.parts[name]) for name, size in ours.parts.items()}
    table["peak allocated"] = ours.peak, dense.peak
    if ours.sampling:
        table["KV cache"] = ours.sampling["KV cache"], dense.sampling["KV cache"]
        table["peak while sampling"] = ours.sampling_peak, dense.sampling_peak
    if ours.host:
        table["pinned on the host"] = ours.host, dense.host
    table["all-gathered a step"] = ours.gathered, dense.gathered
    if ours.routed:
        table["sent to experts a step"] = ours.routed, dense.routed
    if ours.exchanged:
        table["sent for heads a step"] = ours.exchanged, dense.exchanged
    group = f"{options.context_parallel} ranks" if options.context_parallel > 1 else "a rank"
    on_hosts = (
        f"A node's ranks share its memory, and all {ranks} pin {ranks * ours.host / GIB:.2f} GiB."
    )
    return "\n".join(
        [
            f"{options.model} on {ranks} GPU{'s' * (ranks > 1)}: "
            f"{options.step_contents} a step, {options.micro_batch_size} x "
            f"{options.sequence_tokens} tokens at a time on {group}, "
            f"activations: {options.activations}",
            "",
            f"{'GiB a rank':<24}{'NF4':>10}{options.dtype:>10}",
            *(f"{name:<24}{a / GIB:>10.2f}{b / GIB:>10.2f}" for name, (a, b) in table.items()),
            "",
            "Leave 1 to 2 GiB more for CUDA, NCCL and the allocator's slack.",
            *[on_hosts] * bool(ours.host and ranks > 1),
            *[_SAMPLING] * bool(ours.sampling),
            *(_describe_auto(planner, options) if options.activations == "auto" else ()),
        ]
    )
