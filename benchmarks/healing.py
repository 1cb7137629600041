"""How much of a calibrated 4-bit base's divergence it loses by learning from its 16-bit weights.

The command calibrates and trains on one part of the Python language reference. KL(dense || 4-bit)
is measured on another part of it, and on licences, before the first step and after the last.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import texts
from benchmarks.report import Report, parser
from benchmarks.rl_step import read_metrics
from shardq import finetune


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--length", type=int, default=256, help="tokens in a window")
    cli.add_argument("--calibrate", type=int, default=32, help="windows")
    cli.add_argument("--train", type=int, default=128, help="windows, one in each step")
    cli.add_argument("--windows", type=int, default=8, help="held out, of each kind")
    cli.add_argument("--lr", type=float, default=2e-4)
    cli.add_argument("--dtype", choices=("bf16", "fp32"), default="bf16")
    args = cli.parse_args()
    report, parts = Report("healing", args.out), texts.reference()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    files = {
        "train": (parts["training"], args.train),
        "reference": (parts["held out"], args.windows),
        "licences": (texts.licences(), args.windows),
    }
    with tempfile.TemporaryDirectory() as folder, report.attempt(args.model):
        for name, (text, count) in files.items():
            windows = tokenizer.batch_decode(texts.windows(tokenizer, text, count, args.length))
            lines = (json.dumps({"text": window}) + "\n" for window in windows)
            Path(folder, f"{name}.jsonl").write_text("".join(lines))
        flags = f"--model {args.model} --teacher {args.model} --calibrate {args.calibrate}"
        flags += f" --data {folder}/train.jsonl --cache-dir {folder} --out {folder}/run"
        flags += f" --eval-data {folder}/reference.jsonl {folder}/licences.jsonl --eval-every 0"
        flags += f" --no-pack --batch-size 1 --epochs 1 --lr {args.lr} --dtype {args.dtype}"
        if finetune.main([*flags.split(), "--sample-tokens", "0"]):
            raise RuntimeError("the command failed")
        first, last = (m for m in read_metrics(Path(folder, "run")) if "eval_loss" in m)
        for name in ("reference", "licences"):
            before, after = (m[f"eval_loss/{name}.jsonl"] for m in (first, last))
            row = {"KL before": before, "KL after": after, "removed": 1 - after / before}
            report.add(args.model, {"held-out text": name, **row})
    report.finish()


if __name__ == "__main__":
    main()
