"""Generation beside Unsloth and transformers: each from the same files, with a rank-16 adapter.

    python -m benchmarks.generate                                   # Llama-3-8B
    python -m benchmarks.generate --shape qwen3.5-9b qwen3-30b-a3b --rivals
    python -m benchmarks.generate --shape tiny --rivals bf16 --context 16 --sequences 1 4

A token's time is the median between two tokens, as a streamer gets them. Beside it is the time of
the whole call, with its set-up and prefill. With no rivals, the model needs no files.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import contenders, timing
from benchmarks.report import Report, default_device, parser
from benchmarks.step import write_random_model
from benchmarks.workers import Worker, answered

# Each one's class and environment. Outside its trainers, Unsloth uses CUDA graphs only if asked.
RIVALS = {
    "unsloth": ("Unsloth", {}),
    "unsloth-graphs": ("Unsloth", {"UNSLOTH_DECODE_CUDA_GRAPHS": "1"}),
    "bf16": ("Batched", {}),
}
# A call captures its graphs within this many tokens.
_FEW = 16


class Clock(list[float]):
    """A streamer that notes when tokens come."""

    def put(self, _: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generator:
    model: Any

    def call(self, ids: torch.Tensor, tokens: int) -> list[float]:
        """The seconds between a sequence's tokens."""
        mask, clock = torch.ones_like(ids), Clock()
        output = self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=None,
            streamer=clock,
        )
        if output.shape[1] != ids.shape[1] + tokens:
            raise RuntimeError(f"it generated {output.shape[1] - ids.shape[1]} of {tokens} tokens")
        return np.diff(clock[1:]).tolist()

    def warm_up(self, ids: torch.Tensor, tokens: int) -> None:
        self.call(ids, tokens)

    def ready(self) -> dict[str, Any]:
        return {}

    def prompts(self, count: int, context: int) -> torch.Tensor:
        words = self.model.config.vocab_size
        return torch.randint(4, words, (count, context), device=default_device())

    def timed(self, ids: torch.Tensor, tokens: int) -> dict[str, float]:
        between: list[float] = []
        whole = timing.wall_times(lambda: between.extend(self.call(ids, tokens)), 1)[0] / 1e6
        return {"ms a token": 1e3 * statistics.median(between), "whole call, s": whole}

    def first_call(self, context: int) -> float:
        return self.timed(self.prompts(1, context), _FEW)["whole call, s"]

    def steady(self, sequences: int, context: int, tokens: int) -> dict[str, float]:
        self.warm_up(self.prompts(sequences, context), tokens)
        return self.timed(self.prompts(sequences, context), tokens)


class Shardq(Generator, contenders.Shardq):
    def __init__(self, source: Path | str) -> None:
        """From a folder, or from the name of a shape."""
        import shardq
        from benchmarks import models, simulated
        from shardq.hf.load.build import build

        if isinstance(source, Path):
            super().__init__(source)
        else:
            lora, config = models.lora_config(), models.config_of(source)
            empty = build(config, peft_config=lora, replicate_adapter=True, dtype=torch.bfloat16)
            self.model = simulated.fill_randomly(empty, default_device())
        for name, factor in self.model.named_parameters():
            if "lora_B" in name:
                factor.data.normal_(std=1e-3)
        shardq.optimize_(self.model)

    def warm_up(self, ids: torch.Tensor, tokens: int) -> None:
        """Its kernels do not depend on the lengths."""
        self.call(ids[:, :128], 4)

    def mixed(self, prompts: int, context: int, most: int) -> float:
        """New tokens a second, prefill included. Random weights never stop, so lengths are set."""
        from shardq.generation.sampler import Sampling
        from shardq.hf.generate.api import complete

        lengths = np.random.default_rng(0).lognormal(np.log(most / 3), 0.7, prompts)
        limits = lengths.clip(1, most).astype(int).tolist()
        ids, began = self.prompts(prompts, context).tolist(), time.perf_counter()
        complete(self.model, ids, Sampling(most, stop_tokens=()), limits=limits)
        return sum(limits) / (time.perf_counter() - began)

    def gap(self, sequences: int, context: int, tokens: int) -> dict[str, float]:
        """Between the sampler's log-probabilities and a training step's."""
        import shardq

        prompts = self.prompts(sequences, context)
        replies = shardq.generate(self.model, prompts, max_new_tokens=tokens, stop_tokens=())
        gaps = []
        for prompt, reply in zip(prompts[:4], replies, strict=False):
            ids = torch.cat([prompt, prompt.new_tensor(reply.tokens)])
            logits = self.model(input_ids=ids[None]).logits[0, context - 1 : -1].detach()
            trained = logits.float().log_softmax(1).gather(1, ids[context:, None])[:, 0]
            gaps.append((trained.cpu() - torch.tensor(reply.log_probs)).abs())
        return {"largest": torch.cat(gaps).max().item(), "mean": torch.cat(gaps).mean().item()}


class Unsloth(Generator, contenders.Unsloth):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "unsloth", 4096)
        self.model.for_inference()


class Batched(Generator):
    """transformers' continuous batching in bf16. It has no adapter, as if that were merged."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModelForCausalLM

        source = contenders.wait_for(folder)
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        self.model.to(default_device())

    def call(self, ids: torch.Tensor, tokens: int) -> list[float]:
        from transformers import GenerationConfig

        settings = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
        results = self.model.generate_batch(
            ids.tolist(), settings, record_timestamps=True, progress_bar=False
        )
        if [len(result.generated_tokens) for result in results.values()] != [tokens] * len(ids):
            raise RuntimeError("generate_batch left some replies short")
        return np.diff(next(iter(results.values())).timestamps).tolist()


def compare(args: Any, shape: str, folder: Path, report: Report) -> None:
    """One library at a time, since each sizes its cache from the free memory."""
    makers = {name: RIVALS[name] for name in args.rivals} | {"shardq": ("Shardq", {})}
    source, where = folder if args.rivals else shape, {"shape": shape}
    workers = {
        library: Worker(f"benchmarks.generate:{maker}", source, **variables).ask("ready")
        for library, (maker, variables) in makers.items()
    }
    if args.rivals:
        write_random_model(shape, folder)
    unsloth: dict[int, dict[str, float]] = {}  # Its best times for each number of sequences.
    for library, worker in answered(workers, report, args.timeout).items():
        with report.attempt(f"{shape}, {library}"):
            seconds = worker.ask("first_call", args.context).answer(args.timeout)
            report.add("First call", where | {"library": library, "s": seconds})
            counts = [n for n in args.sequences if library == "shardq" or n in args.compared]
            for count in counts:
                facts = worker.ask("steady", count, args.context, args.tokens).answer(args.timeout)
                if library.startswith("unsloth"):
                    best = unsloth.get(count, facts)
                    unsloth[count] = {clock: min(best[clock], facts[clock]) for clock in facts}
                elif theirs := unsloth.get(count):
                    facts |= {
                        f"Unsloth's / {clock}": theirs[clock] / facts[clock] for clock in facts
                    }
                report.add("Steady", where | {"library": library, "sequences": count, **facts})
            if library == "shardq":
                _measure_alone(args, worker, where, 1e3 * count / facts["ms a token"], report)
        worker.stop()


def _measure_alone(args: Any, worker: Worker, where: Any, steady: float, report: Report) -> None:
    """`steady` is the rate of the largest batch."""
    prompts = 2 * args.sequences[-1]
    for context in (max(args.context // 8, 1), args.context):
        rate = worker.ask("mixed", prompts, context, args.context).answer(args.timeout)
        row = {"prompts": prompts, "prompt tokens": context, "tokens/s": rate}
        report.add("Mixed lengths", where | row | {"share of the steady rate": rate / steady})
    for count in args.compared:
        gap = worker.ask("gap", count, args.context, args.tokens).answer(args.timeout)
        report.add("Gap to a training step's log-probabilities", where | {"sequences": count} | gap)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", nargs="+", default=["llama-3-8b"], help="in benchmarks/models.py")
    cli.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    cli.add_argument("--sequences", nargs="+", type=int, default=[1, 4, 8, 16, 33, 64, 128, 256])
    cli.add_argument("--compared", nargs="+", type=int, default=[1, 64], help="the rivals' batches")
    cli.add_argument("--context", type=int, default=1024, help="tokens of each prompt")
    cli.add_argument("--tokens", type=int, default=128, help="timed new tokens")
    cli.add_argument("--timeout", type=float, default=600, help="seconds")
    args = cli.parse_args()
    report = Report("generate", args.out)
    for shape in args.shape:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, shape, Path(folder), report)
    report.finish()


if __name__ == "__main__":
    main()
