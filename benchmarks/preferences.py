"""A step of DPO beside TRL's DPOTrainer with bitsandbytes, on one device.

    python -m benchmarks.preferences                # needs a GPU of 80 GB, and 16 GB of disk
    python -m benchmarks.preferences --shape tiny --length 32 --pairs 2   # on any device

Both load the same random model in NF4 with a rank 16 adapter, and step on the same pairs, the
reference's pass included. Each set-up has a process of its own. Pairs of mixed lengths favour
packing; those of one length do not.
"""

from __future__ import annotations

import importlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import GIB, TARGETS
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.step import write_random_model
from benchmarks.workers import Worker

_WARMUP, _BETA, _RATE = 4, 0.1, 1e-5
_WORDS = 500  # Of the vocabulary, which costs the same whichever are used.
_END = 2
# Each set-up's class and its argument. TRL's come first, as the baseline.
SETUPS = {
    "TRL, checkpointing": ("Trl", True),
    "TRL, no checkpointing": ("Trl", False),
    "shardq, recomputed": ("Command", "--activations recompute"),
    "shardq, auto": ("Command", "--activations auto"),
    "shardq, auto, INT8": ("Command", "--activations auto --compute int8"),
}

Pairs = list[list[list[int]]]  # The tokens of each prompt, chosen answer and rejected answer.


def draw_pairs(count: int, length: int, mixed: bool) -> Pairs:
    """With its end token, a prompt and an answer have up to `length` tokens."""
    random, pairs = np.random.default_rng(0), []
    for _ in range(count):
        most = np.array([length // 4, *[length - length // 4 - 1] * 2])
        sizes = random.integers(most // 4, most, endpoint=True) if mixed else most
        pairs.append([random.integers(4, _WORDS, size).tolist() for size in sizes])
    return pairs


class Clock:
    """Times the steps after the first few, and reads the peak of memory over those."""

    def __init__(self) -> None:
        self._ticks: list[float] = []

    def tick(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            if len(self._ticks) == _WARMUP - 1:
                torch.cuda.reset_peak_memory_stats()
        self._ticks.append(time.perf_counter())

    def facts(self, losses: list[float]) -> dict[str, Any]:
        times = 1e3 * np.diff(self._ticks[_WARMUP - 1 :])
        return {
            "ms": float(statistics.median(times)),
            "spread ms": float(np.ptp(times)),
            "GiB": torch.cuda.max_memory_allocated() / GIB if torch.cuda.is_available() else None,
            "first loss": losses[0],
            "last loss": losses[-1],
        }


class Setup:
    libraries: tuple[str, ...]

    def start(self) -> None:
        """All set-ups import at once, before any is timed."""
        for name in self.libraries:
            importlib.import_module(name)


class Command(Setup):
    libraries = ("shardq.finetune.setup.model", "shardq.finetune.run.step")

    def __init__(self, folder: Path, flags: str) -> None:
        self._flags = f"--model {folder} --dpo-beta {_BETA} --dtype bf16 {flags}"

    def measure(self, pairs: Pairs, length: int, steps: int) -> dict[str, Any]:
        from transformers import AutoConfig

        from shardq import _world
        from shardq.data.pairs import best_fit
        from shardq.finetune.run.step import Stepper
        from shardq.finetune.settings.options import fit_hardware, parse
        from shardq.finetune.setup.model import load_model

        def sample(prompt: list[int], answer: list[int]) -> Any:
            ids = np.array([*prompt, *answer, _END])
            return ids, np.arange(len(ids)) >= len(prompt)

        samples = [[sample(prompt, answer) for answer in answers] for prompt, *answers in pairs]
        owners = best_fit(np.array([[len(ids) for ids, _ in pair] for pair in samples]), length)
        sequences: list[Any] = [[] for _ in range(owners.max() + 1)]
        for owner, pair in zip(owners, samples, strict=True):
            sequences[owner] += pair

        device, count = _world.join(), len(sequences)
        sizes = f"--seq-len {length} --batch-size {count} --micro-batch-size {count}"
        options = fit_hardware(parse(f"{self._flags} {sizes}".split()), 1, device.type == "cuda")
        model = load_model(options, AutoConfig.from_pretrained(options.model), device)
        stepper, clock, losses = Stepper(model, options), Clock(), []
        for step in range(_WARMUP + steps):
            losses.append(stepper.train(sequences, _RATE, step + 1)["loss"])
            clock.tick()
        return clock.facts(losses)


class Trl(Setup):
    libraries = ("bitsandbytes", "trl.trainer.dpo_trainer")

    def __init__(self, folder: Path, checkpointing: bool) -> None:
        self._folder, self._checkpointing = folder, checkpointing

    def measure(self, pairs: Pairs, length: int, steps: int) -> dict[str, Any]:
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
        from trl import DPOConfig, DPOTrainer

        nf4 = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        device, clock = default_device(), Clock()
        model = AutoModelForCausalLM.from_pretrained(
            self._folder, quantization_config=nf4, dtype=torch.bfloat16, device_map={"": device}
        )

        class Ticking(TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                clock.tick()

        texts = [["".join(f" w{token}" for token in ids) for ids in pair] for pair in pairs]
        records = [dict(zip(("prompt", "chosen", "rejected"), t, strict=True)) for t in texts]
        settings = DPOConfig(
            str(self._folder / "trl"),
            beta=_BETA,
            learning_rate=_RATE,
            lr_scheduler_type="constant",
            max_length=length,
            max_steps=_WARMUP + steps,
            per_device_train_batch_size=len(pairs),
            gradient_checkpointing=self._checkpointing,
            bf16=True,
            use_cpu=device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = DPOTrainer(
            model,
            args=settings,
            train_dataset=Dataset.from_list(records),  # Each epoch is one step.
            processing_class=_word_tokenizer(),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS),
            callbacks=[Ticking()],
        )
        trainer.train()
        return clock.facts([log["loss"] for log in trainer.state.log_history if "loss" in log])


def _word_tokenizer() -> Any:
    """Reads `w17` as token 17."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {f"w{token}": token for token in range(4, _WORDS)}
    core = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": _END, "<pad>": 3, **words}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()  # type: ignore[assignment]
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")


def start(args: Any, folder: Path) -> dict[str, Worker]:
    return {
        name: Worker(f"benchmarks.preferences:{maker}", folder, argument).ask("start")
        for name, (maker, argument) in SETUPS.items()
        if name in args.setups
    }


def compare(args: Any, workers: dict[str, Worker], mixed: bool, report: Report) -> None:
    pairs = draw_pairs(args.pairs, args.length, mixed)
    table, theirs = "Mixed lengths" if mixed else "One length", []
    for name, worker in workers.items():
        with report.attempt(f"{table}: {name}"):
            facts = worker.ask("measure", pairs, args.length, args.steps).answer(args.timeout)
            if SETUPS[name][0] == "Trl":
                theirs.append(facts)
            elif theirs:
                least = {key: min(row[key] or 0 for row in theirs) for key in ("ms", "GiB")}
                facts["speed / TRL's fastest"] = ratio(least["ms"], facts["ms"])
                facts["memory / TRL's least"] = ratio(facts["GiB"], least["GiB"])
            report.add(table, {"set-up": name, **facts})
        worker.stop()


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", default="llama-3-8b", help="a name in benchmarks/models.py")
    cli.add_argument("--pairs", type=int, default=4, help="in a step")
    cli.add_argument("--length", type=int, default=1024, help="of a prompt with an answer")
    cli.add_argument("--lengths", nargs="+", choices=("mixed", "one"), default=("mixed", "one"))
    cli.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    cli.add_argument("--steps", type=int, default=5, help="timed steps")
    cli.add_argument("--timeout", type=float, default=600, help="seconds for each set-up")
    args = cli.parse_args()
    report = Report("preferences", args.out)
    with tempfile.TemporaryDirectory() as folder:
        workers = {lengths: start(args, Path(folder)) for lengths in args.lengths}
        write_random_model(args.shape, Path(folder))
        for worker in (worker for some in workers.values() for worker in some.values()):
            worker.answer(args.timeout)
        for lengths, some in workers.items():
            compare(args, some, lengths == "mixed", report)
    report.finish()


if __name__ == "__main__":
    main()
