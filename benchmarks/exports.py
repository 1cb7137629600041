"""How much of an adapter's held-out gain does each merged export keep?

A short LoRA run on a real model, on each table. Every export is decoded by stock transformers.
The text is the Python language reference.
"""

from __future__ import annotations

import json
import statistics
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardq
from benchmarks import texts
from benchmarks.report import Report, default_device, parser
from shardq._exports import CALIBRATED

FORMATS = ("merged-gguf", "merged-compressed-tensors", "merged-original")


@torch.no_grad()
def loss_of(model: Any, windows: torch.Tensor) -> float:
    batches = windows.to(model.device).split(2)
    return statistics.mean(float(model(input_ids=ids, labels=ids).loss) for ids in batches)


def stock(folder: str, format: str) -> Any:
    options = {"gguf_file": "model.gguf"} if format.endswith("gguf") else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    # compressed-tensors decodes in the first forward, and FP4 always into bf16.
    with torch.no_grad(), torch.autocast(default_device().type, torch.bfloat16):
        model.to(default_device())(torch.zeros(1, 1, dtype=torch.long, device=model.device))
    for weight in filter(torch.is_floating_point, model.parameters()):
        weight.data = weight.data.float()
    return model


def train_(model: Any, samples: torch.Tensor, args: Any) -> None:
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=0)
    for ids in samples.to(model.device).split(1):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--tables", nargs="*", default=["nf4", "int4"])
    cli.add_argument("--formats", nargs="*", default=FORMATS)
    cli.add_argument("--targets", nargs="*", help="the layers to adapt; by default all")
    cli.add_argument("--from-4-bits", action="store_true", help="with no original weights at hand")
    cli.add_argument("--lr", type=float, default=5e-4)
    for name, count in {"steps": 32, "length": 256, "held-out": 8}.items():
        cli.add_argument(f"--{name}", type=int, default=count)
    args = cli.parse_args()
    report = Report("exports", args.out)
    report.notes.append(json.dumps(vars(args), default=str))
    tokenizer, parts = AutoTokenizer.from_pretrained(args.model), texts.reference()
    samples = texts.windows(tokenizer, parts["training"], args.steps, args.length)
    held_out = texts.windows(tokenizer, parts["held out"], args.held_out, args.length)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=args.targets or "all-linear")

    published = tempfile.TemporaryDirectory()
    for table in args.tables:
        base = shardq.from_pretrained(args.model, dtype=torch.float32, table=table)
        if args.from_4_bits:
            shardq.export(base, files := f"{published.name}/{table}", "compressed-tensors")
            base = shardq.from_pretrained(files, dtype=torch.float32)
        with tempfile.TemporaryDirectory() as folder:
            shardq.export(base, folder, "merged")  # The same values train faster dense on a CPU.
            torch.manual_seed(0)
            dense = get_peft_model(stock(folder, "merged"), lora)
            before = loss_of(dense, held_out)
            train_(dense, samples, args)
            after = loss_of(dense, held_out)
        model = get_peft_model(base, lora)
        set_peft_model_state_dict(model, get_peft_model_state_dict(dense))
        for format in args.formats:
            batches = samples.split(2) if format in CALIBRATED else None
            with tempfile.TemporaryDirectory() as folder:
                add_files = tokenizer.save_pretrained
                shardq.export(model, folder, format, calibration=batches, add_files=add_files)
                loss = loss_of(stock(folder, format), held_out)
            row = {"table": table, "format": format, "before": before, "with the adapter": after}
            row |= {"exported": loss, "share of the gain": (before - loss) / (before - after)}
            report.add("Held-out loss", row)
    published.cleanup()
    report.finish()


if __name__ == "__main__":
    main()
