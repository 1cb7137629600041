"""A whole step of GRPO, sampling included, beside TRL's GRPOTrainer and Unsloth, on one device.

    python -m benchmarks.rl_step                    # needs a GPU of 80 GB, and 16 GB of disk
    python -m benchmarks.rl_step --shape tiny --prompts 2 --generations 4 --max-new-tokens 16
    python -m benchmarks.rl_step --shape qwen3-8b --alone --gib 23    # on a 24 GB card

All load the same random model in 4 bits with a rank 16 adapter. Some of its tokens end a reply, so
lengths are mixed; compare the set-ups' mean lengths before their times. No set-up uses vLLM.
The peak memory of a shardq model leaves out sampling, which takes whatever is free.
The rivals take a first step side by side. Then each set-up is timed alone.
"""

from __future__ import annotations

import gc
import json
import statistics
import tempfile
import time
from argparse import Namespace
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import rl_rewards
from benchmarks.contenders import GIB, TARGETS, cap_memory
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.step import write_random_model
from benchmarks.workers import Worker, answered

_RATE = 1e-5
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
# Each set-up's class and its argument. The rivals come first, as the baseline.
SETUPS = {
    "TRL, bitsandbytes": ("Trl", "bitsandbytes"),
    "TRL, bitsandbytes, no checkpointing": ("Trl", "bitsandbytes, kept"),
    "Unsloth": ("Trl", "unsloth"),
    "TRL, shardq": ("Trl", "shardq"),
    "shardq": ("Command", ""),
    "shardq, INT8": ("Command", "--compute int8"),
}


def write_inputs(args: Namespace, folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

    write_random_model(args.shape, folder, weights=not args.alone)
    size, random = AutoConfig.from_pretrained(folder).vocab_size, np.random.default_rng(0)
    # So many tokens end a reply that one is expected within 0.4 of the longest.
    first_stop = size - max(round(size / (0.4 * args.max_new_tokens)), 1)
    words = [*_SPECIAL.values(), *(f"w{token}" for token in range(len(_SPECIAL), size))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()  # type: ignore[assignment]
    PreTrainedTokenizerFast(tokenizer_object=core, **_SPECIAL).save_pretrained(folder)
    GenerationConfig(eos_token_id=[2, *range(first_stop, size)]).save_pretrained(folder)
    lengths = random.integers(args.prompt_tokens // 2, args.prompt_tokens, args.prompts)
    prompts = (" ".join(random.choice(words[4:first_stop], length)) for length in lengths)
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in prompts)
    )


def in_bitsandbytes(name: str | Path, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    where = {"": default_device()}
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=nf4, dtype=dtype, device_map=where
    )
    # On some CPUs, a forward in eval mode would repack the weights for a kernel with no backward.
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def read_metrics(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def _made_in_place(folder: str, device: Any, seed: int, adapter: None, **keywords: Any) -> Any:
    from transformers import AutoConfig

    from benchmarks.simulated import fill_randomly
    from shardq.hf.load.build import build

    return fill_randomly(build(AutoConfig.from_pretrained(folder), **keywords), device)


class Command:
    def __init__(self, folder: Path, flags: str) -> None:
        self._folder, self._flags = folder, flags

    def warm_up(self, args: Namespace) -> None:
        import shardq.finetune.command  # noqa: F401

    def measure(self, args: Namespace) -> dict[str, Any]:
        from shardq.finetune import main

        cap_memory(args.gib)
        folder, out = self._folder, Path(tempfile.mkdtemp(dir=self._folder))
        flags = f"--model {folder} --data {folder}/prompts.jsonl --cache-dir {folder} --out {out}"
        flags += f" --reward {rl_rewards.__file__}:arbitrary --batch-size {args.prompts}"
        flags += f" --generations {args.generations} --max-new-tokens {args.max_new_tokens}"
        flags += f" --steps {1 + args.steps} --lr {_RATE} --eval-size 0 --sample-tokens 0"
        in_place = mock.patch("shardq.finetune.setup.model.from_pretrained", _made_in_place)
        with in_place if args.alone else nullcontext():
            if main(f"{flags} --dtype bf16 {self._flags}".split()):
                raise RuntimeError("the command failed")
        steps = read_metrics(out)[1:]
        return {
            "s": statistics.mean(step["tokens"] / step["tokens_per_second"] for step in steps),
            "mean length": statistics.mean(step["length"] for step in steps),
            "GiB": max(step.get("allocated_gib", 0) for step in steps) or None,
            "s sampling": statistics.mean(step["generate_seconds"] for step in steps),
        }


class Trl:
    def __init__(self, folder: Path, base: str) -> None:
        self._folder, self._base = folder, base

    def _load(self, length: int) -> Any:
        lora = {"r": 16, "lora_alpha": 32, "target_modules": TARGETS}
        if self._base == "unsloth":
            from unsloth import FastLanguageModel  # Before TRL, which it patches.

            model, _ = FastLanguageModel.from_pretrained(
                str(self._folder), max_seq_length=length, load_in_4bit=True, dtype=torch.bfloat16
            )
            return FastLanguageModel.get_peft_model(model, **lora)
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(task_type="CAUSAL_LM", **lora)
        if self._base != "shardq":
            return get_peft_model(in_bitsandbytes(self._folder, torch.bfloat16), config)
        import shardq

        return shardq.optimize_(shardq.from_pretrained(self._folder, peft_config=config))

    def warm_up(self, args: Namespace) -> None:
        self._model = self._load(args.prompt_tokens + args.max_new_tokens)
        if self._base != "shardq":  # Which would fit its settings to the memory that others leave.
            self._train(args, 0, 1)
            gc.collect()
            torch.cuda.empty_cache()

    def measure(self, args: Namespace) -> dict[str, Any]:
        cap_memory(args.gib)
        return self._train(args, int(self._base == "shardq"), args.steps)

    def _train(self, args: Namespace, untimed: int, timed: int) -> dict[str, Any]:
        from datasets import Dataset
        from transformers import AutoTokenizer, GenerationConfig, TrainerCallback
        from trl import GRPOConfig, GRPOTrainer

        gpu, ticks = torch.cuda.is_available(), []

        class Ticking(TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                if not ticks:
                    self.on_step_end()

            def on_step_end(self, *_: Any, **__: Any) -> None:
                if gpu:
                    torch.cuda.synchronize()
                    if len(ticks) == untimed:
                        torch.cuda.reset_peak_memory_stats()
                ticks.append(time.perf_counter())

        stops = GenerationConfig.from_pretrained(self._folder).eos_token_id
        settings = GRPOConfig(
            str(self._folder / "trl"),
            learning_rate=_RATE,
            max_steps=untimed + timed,
            num_generations=args.generations,
            max_completion_length=args.max_new_tokens,
            # All replies are sampled at once, and trained on a group at a time.
            per_device_train_batch_size=args.generations,
            gradient_accumulation_steps=args.prompts,
            generation_kwargs={"eos_token_id": stops},
            gradient_checkpointing=self._base in ("bitsandbytes", "unsloth"),
            bf16=True,
            use_cpu=not gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lines = (self._folder / "prompts.jsonl").read_text().splitlines()
        trainer = GRPOTrainer(
            self._model,
            rl_rewards.arbitrary,
            settings,
            train_dataset=Dataset.from_list([*map(json.loads, lines)]),
            processing_class=AutoTokenizer.from_pretrained(self._folder),
            callbacks=[Ticking()],
        )
        trainer.train()
        lengths = [
            log["completions/mean_length"] for log in trainer.state.log_history if "loss" in log
        ]
        return {
            "s": (ticks[-1] - ticks[untimed]) / timed,
            "mean length": statistics.mean(lengths[untimed:]),
            "GiB": torch.cuda.max_memory_allocated() / GIB if gpu else None,
        }


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--shape", default="llama-3-8b", help="a name in benchmarks/models.py")
    cli.add_argument("--prompts", type=int, default=16, help="in a step")
    cli.add_argument("--generations", type=int, default=8)
    cli.add_argument("--prompt-tokens", type=int, default=128, help="at most")
    cli.add_argument("--max-new-tokens", type=int, default=512)
    cli.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    cli.add_argument(
        "--alone", action="store_true", help="the command, with no files or early stops"
    )
    cli.add_argument("--steps", type=int, default=3, help="timed steps")
    cli.add_argument("--gib", type=float, help="a cap on the GPU's memory")
    cli.add_argument("--timeout", type=float, default=1200, help="seconds for each set-up")
    args = cli.parse_args()
    report, rivals = Report("rl_step", args.out), []
    if args.alone:
        args.setups = ["shardq"]
    if "Unsloth" in args.setups and not find_spec("unsloth"):
        args.setups.remove("Unsloth")
        report.notes.append("Unsloth is not installed, and was not run.")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(args, Path(folder))
        workers = {
            name: Worker(f"benchmarks.rl_step:{maker}", Path(folder), argument).ask("warm_up", args)
            for name, (maker, argument) in SETUPS.items()
            if name in args.setups
        }
        for name, worker in answered(workers, report, args.timeout).items():
            with report.attempt(name):
                facts = worker.ask("measure", args).answer(args.timeout)
                if "shardq" not in name:
                    rivals.append(facts["s"])
                elif rivals:
                    facts["speed / the fastest rival's"] = ratio(min(rivals), facts["s"])
                report.add("A step", {"set-up": name, **facts})
            worker.stop()
    report.finish()


if __name__ == "__main__":
    main()
