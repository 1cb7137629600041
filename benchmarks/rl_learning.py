"""Whether a real model learns by GRPO, beside TRL's GRPOTrainer with bitsandbytes.

The task is to name the larger of two numbers within a few tokens, which `final_answer` checks. Both
get the same prompts, adapter, rate and number of sampled replies. Accuracy is that of the likeliest
reply to pairs of numbers that training never shows, in either order.
"""

from __future__ import annotations

import itertools
import json
import random
import statistics
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import TARGETS
from benchmarks.quality import standard_error
from benchmarks.report import Report, parser
from benchmarks.rl_step import in_bitsandbytes, read_metrics
from shardq import finetune
from shardq.finetune.rl.answers import final_answer
from shardq.finetune.setup.parallelism import DTYPES

Records = list[dict[str, str]]


def draw_task(args: Namespace) -> tuple[Records, Records]:
    draws, pairs = random.Random(0), list(itertools.combinations(range(10, 100), 2))
    records = [
        {"prompt": "Larger of {} and {}:".format(*draws.sample(pair, 2)), "answer": str(pair[1])}
        for pair in draws.sample(pairs, len(pairs))
    ]
    return records[args.held_out :], records[: args.held_out]


def with_shardq(args: Namespace, seed: int, folder: Path) -> tuple[float, float]:
    for name, records in zip(("train", "test"), draw_task(args), strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    flags = f"--model {args.model} --data {folder}/train.jsonl --eval-data {folder}/test.jsonl"
    flags += f" --reward final_answer --batch-size {args.prompts} --generations {args.generations}"
    flags += f" --max-new-tokens {args.max_new_tokens} --steps {args.steps} --lr {args.lr}"
    flags += f" --schedule constant --warmup 0 --seed {seed} --dtype {args.dtype} --eval-every 0"
    if finetune.main(f"{flags} --sample-tokens 0 --cache-dir {folder} --out {folder}/run".split()):
        raise RuntimeError("the command failed")
    before, after = (m["eval_reward"] for m in read_metrics(folder / "run") if "eval_reward" in m)
    return before, after


def with_trl(args: Namespace, seed: int, folder: Path) -> tuple[float, float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    train, test = draw_task(args)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")

    def reward(completions: list[str], answer: list[str], **_: Any) -> Any:
        return final_answer(completions, answer)

    def accuracy(model: Any) -> float:
        inputs = tokenizer([r["prompt"] for r in test], padding=True, return_tensors="pt")
        limit = {"max_new_tokens": args.max_new_tokens, "do_sample": False, "use_cache": True}
        tokens = model.eval().generate(**inputs.to(model.device), **limit)
        replies = tokenizer.batch_decode(
            tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        return statistics.mean(reward(replies, [r["answer"] for r in test]))

    settings = GRPOConfig(
        str(folder),
        seed=seed,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        num_generations=args.generations,
        max_completion_length=args.max_new_tokens,
        per_device_train_batch_size=args.prompts * args.generations,
        gradient_checkpointing=False,
        bf16=args.dtype == "bf16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    torch.manual_seed(seed)
    trainer = GRPOTrainer(
        in_bitsandbytes(args.model, DTYPES[args.dtype]),
        reward,
        settings,
        train_dataset=Dataset.from_list(train),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS, task_type="CAUSAL_LM"),
    )
    before = accuracy(trainer.model)
    trainer.train()
    return before, accuracy(trainer.model)


TRAINERS = {"shardq": with_shardq, "trl": with_trl}


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    cli.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    cli.add_argument("--steps", type=int, default=15)
    cli.add_argument("--prompts", type=int, default=4, help="in a step")
    cli.add_argument("--generations", type=int, default=8)
    cli.add_argument("--max-new-tokens", type=int, default=3)
    cli.add_argument("--held-out", type=int, default=100)
    cli.add_argument("--lr", type=float, default=3e-4)
    cli.add_argument("--dtype", choices=("bf16", "fp32"), default="bf16")
    args = cli.parse_args()
    report = Report("rl_learning", args.out)
    for name in args.trainers:
        found = []
        for seed in args.seeds:
            with report.attempt(f"{name}, seed {seed}"), tempfile.TemporaryDirectory() as folder:
                began = time.process_time()
                before, after = TRAINERS[name](args, seed, Path(folder))
                found.append(after)
                row = {"before": before, "after": after, "CPU s": time.process_time() - began}
                report.add("Held-out accuracy", {"trainer": name, "seed": seed, **row})
        if found:
            row = {"after": statistics.mean(found), "standard error": standard_error(found)}
            report.add("Means", {"trainer": name, **row})
    report.finish()


if __name__ == "__main__":
    main()
