"""Long samples: tiles, and context parallelism as the first rank of a simulated world.

    python -m benchmarks.long                 # the 8B shape's memory and time, on an 80 GB GPU
    python -m benchmarks.long --count         # bytes for each token, counted on a CPU
    python -m benchmarks.long --shape tiny    # a smoke test, on any device

The shortest sample runs through the whole model. Otherwise only three blocks run, and a tensor of
the other blocks' weights and optimizer state lies beside them.
Attention takes minutes on the longest samples. `--rows` cuts a batch into so many, which take the
same memory. A simulated rank copies what it would send, so its time says nothing about a network.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import shardq
from benchmarks import models
from benchmarks.contenders import GIB, Load, Loop, cap_memory
from benchmarks.live_bytes import LiveBytes
from benchmarks.report import Report, default_device, parser
from benchmarks.simulated import fill_randomly
from benchmarks.workers import Worker
from shardq.hf.load.build import build
from shardq.nn.block import sizes
from shardq.parallel import shards

_BLOCKS = 3
# Ranks, tokens, and the GiB that a card has left beside CUDA's own context.
_TARGETS = {
    "160k": (1, 160_000, 23),
    "600k": (1, 600_000, 78),
    "1m": (8, 1_000_000, 23),
    "4m": (8, 4_000_000, 78),
}
_TIMED_TOKENS = 65536
# The counted model is this many times narrower, and its batches and tiles this many times shorter.
_NARROWER, _SHORTER = 8, 64


@contextmanager
def shrunk(tokens: float, width: float = 1) -> Iterator[None]:
    """Tiles and groups of heads for batches and models that are so many times smaller."""
    limits = {"LONG_TOKENS": tokens, "TILE_TOKENS": tokens, "GROUP_VALUES": tokens * width}
    smaller = {name: int(getattr(sizes, name) / factor) for name, factor in limits.items()}
    with mock.patch.multiple(sizes, **smaller):
        yield


def without_tiles() -> Any:
    return mock.patch.object(sizes, "LONG_TOKENS", math.inf)


class Rank(Loop):
    """A few blocks of `config`, or all, as the first of `ranks` that share each batch."""

    def __init__(self, config: Any, ranks: int, whole: bool = False) -> None:
        device, self.blocks, self.sent = default_device(), config.num_hidden_layers, 0
        config.num_hidden_layers = self.running = (
            self.blocks if whole else min(self.blocks, _BLOCKS)
        )
        self.ranks = ranks
        mesh = models.simulated_world(ranks, device) if ranks > 1 else None
        settings: Any = {"mesh": mesh, "context_parallel": ranks, "dtype": torch.bfloat16}
        model = build(config, peft_config=models.lora_config(), replicate_adapter=True, **settings)
        models.keep_gradients_local(fill_randomly(model, device))
        super().__init__(shardq.optimize_(model, activations="offload", compile=False))
        # A trained value also has a gradient and two moments.
        block = model.get_base_model().model.layers[0].parameters()
        own = ((shards.local(p), 1 + 3 * p.requires_grad) for p in block)
        each = sum(getattr(shard, "packed", shard).nbytes * copies for shard, copies in own)
        self._others = torch.empty(
            each * (self.blocks - self.running), dtype=torch.uint8, device=device
        )

    def _all_to_all(self, output: Any, input: Any, _: Any, sent: list[int], group: Any) -> None:
        self.sent += sum(sent[1:]) * input.element_size()
        for part in output.split(max(len(input), 1)):
            part.copy_(input[: len(part)])

    def exchanging(self) -> Any:
        self.sent = 0
        return mock.patch.object(dist, "all_to_all_single", self._all_to_all)

    def peak(self, tokens: int, rows: int, gib: float, shorter: int) -> dict[str, Any]:
        """Of one step, after a short one has made the optimizer's state."""
        cap_memory(gib)
        with shrunk(shorter):
            with self.exchanging():
                self.prepare(Load(1, 64, "offload"))()
            began = time.perf_counter()
            with self.exchanging():
                loss = self.prepare(Load(rows, tokens // shorter // rows, "offload"))()
        facts = {"loss": loss, "blocks": self.running, "s": time.perf_counter() - began}
        facts["GB sent, all blocks"] = self._sent_by_all() / 1e9
        if torch.cuda.is_available():
            facts["GiB"] = torch.cuda.max_memory_allocated() / GIB
            facts["reserved GiB"] = torch.cuda.max_memory_reserved() / GIB
        return facts

    def time(self, tiled: bool, shorter: int) -> dict[str, Any]:
        with self.exchanging(), shrunk(shorter) if tiled else without_tiles():
            return self.measure(Load(1, _TIMED_TOKENS // shorter, "offload"), 2, 1)

    def _sent_by_all(self) -> float:
        return self.sent * self.blocks / self.running

    def count(self, tiled: bool) -> dict[str, Any]:
        """For 2^20 tokens on this rank. Short rows spare the CPU's attention."""
        tokens = 2**20 // _SHORTER
        ids = torch.ones(tokens * self.ranks // 64, 64, dtype=torch.long)
        limits = shrunk(_SHORTER, _NARROWER) if tiled else without_tiles()
        with limits, self.exchanging(), LiveBytes() as live:
            self.model(ids, labels=ids).loss.backward()
        return {
            "live KB for each of a rank's tokens": live.peak / tokens * _NARROWER / 1e3,
            "KB sent for each, all blocks": self._sent_by_all() / tokens * _NARROWER / 1e3,
        }


def narrowed(config: Any) -> Any:
    for name in ("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"):
        if hasattr(config, name):
            setattr(config, name, getattr(config, name) // _NARROWER)
    config.vocab_size = 256
    return config


def _ask(config: Any, ranks: int, timeout: float, *call: Any, whole: bool = False) -> Any:
    worker = Worker(
        "benchmarks.long:Rank",
        config,
        ranks,
        whole,
        **({"CUDA_VISIBLE_DEVICES": ""} if call[0] == "count" else {}),
    )
    try:
        return worker.ask(*call).answer(timeout)
    finally:
        worker.stop()


def count(args: Any, report: Report) -> None:
    report.notes.append(f"A model {_NARROWER} times narrower, on a CPU, scaled back to its width.")
    for ranks, tiled in ((1, False), (1, True), (8, True)):
        with report.attempt(f"{ranks} ranks"):
            facts = _ask(
                narrowed(models.config_of(args.shape)), ranks, args.timeout, "count", tiled
            )
            report.add("Counted", {"ranks": ranks, "tiles": tiled, **facts})


def measure(args: Any, report: Report) -> None:
    config, shorter = models.config_of(args.shape), 8192 if "tiny" in args.shape else 1
    for name, rows in zip(_TARGETS, args.rows, strict=True):
        if name not in args.cases:
            continue
        ranks, tokens, gib = _TARGETS[name]
        with report.attempt(f"{tokens} tokens on {ranks} ranks"):
            call, whole = ("peak", tokens, rows, gib, shorter), name == "160k"
            facts = _ask(config, ranks, args.timeout, *call, whole=whole)
            case = {"ranks": ranks, "tokens": tokens // shorter, "rows": rows, "cap": gib}
            report.add("Memory", case | facts)
    alone = None
    for ranks, tiled in ((1, True), (1, False), (8, True)) if "time" in args.cases else ():
        with report.attempt(f"time on {ranks} ranks"):
            facts = _ask(config, ranks, args.timeout, "time", tiled, shorter)
            alone = alone or facts["ms"]
            facts["time x ranks / the first row's"] = facts["ms"] * ranks / alone
            report.add(
                f"{_TIMED_TOKENS // shorter} tokens", {"ranks": ranks, "tiles": tiled, **facts}
            )


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", default="llama-3-8b", help="in benchmarks/models.py")
    cli.add_argument("--count", action="store_true")
    cases = [*_TARGETS, "time"]
    cli.add_argument("--cases", nargs="+", choices=cases, default=cases)
    cli.add_argument("--rows", nargs=4, type=int, default=[1] * 4, help="for each of the batches")
    cli.add_argument("--timeout", type=float, default=3600, help="seconds for each case")
    args = cli.parse_args()
    report = Report("long-count" if args.count else "long", args.out)
    (count if args.count else measure)(args, report)
    report.finish()


if __name__ == "__main__":
    main()
