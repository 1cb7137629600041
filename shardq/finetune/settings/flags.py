"""The command's flags, with their help and the values that each accepts."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardq.data.records.shapes import FIELDS
from shardq.data.records.values import field_name

EXPORTS = ("adapter", "merged", "bitsandbytes", "merged-bitsandbytes")
DEFAULTS = {"seq_len": 2048, "batch_size": 8, "lr": 2e-4}
# The shipped sample is a demonstration that has to finish on a laptop.
SAMPLE_DEFAULTS = {"seq_len": 256, "batch_size": 2, "lr": 1e-3}
MICRO_BATCH_TOKENS = 4096


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < most:
            noun = "a whole number" if kind is int else "a number"
            limit = f" and below {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} of at least {least}{limit}")
        return value

    return convert


def _column(text: str) -> tuple[str, str]:
    field, _, name = map(field_name, text.partition("="))
    if field not in FIELDS or not name:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not FIELD=NAME, with FIELD one of {', '.join(FIELDS)}"
        )
    return field, name


class Flags:
    """`parser` yields only the flags that were given, so that they can override a config."""

    def __init__(self) -> None:
        self.parser = argparse.ArgumentParser(
            prog="shardq",
            usage="shardq [options], or torchrun [--nproc-per-node N] -m shardq.finetune [options]",
            description="Fine-tune a Hugging Face model with LoRA on 4-bit sharded weights.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.actions: dict[str, argparse.Action] = {}
        self.defaults: dict[str, Any] = {}
        for title, declare in _SECTIONS.items():
            declare(self._adder(title))

    def _adder(self, title: str) -> Callable[..., None]:
        group = self.parser.add_argument_group(title)

        def add(flag: str, text: str, default: Any = None, **settings: Any) -> None:
            name = flag[2:].replace("-", "_")
            if name in DEFAULTS:
                text += f" (default: {DEFAULTS[name]}; {SAMPLE_DEFAULTS[name]} for the sample)"
            elif default is not None:
                self.defaults[name] = default
                text += "" if isinstance(default, bool) else f" (default: {default})"
            if "type" in settings:
                settings.setdefault("metavar", "X" if settings["type"] is _REAL else "N")
            self.actions[name] = group.add_argument(flag, help=text, **settings)

        return add


_POSITIVE, _WHOLE, _REAL = _number(int, 1), _number(int, 0), _number(float, 0)
_CHOICE = {"action": argparse.BooleanOptionalAction}
_SWITCH = {**_CHOICE, "default": False}
_FILES = {"nargs": "+", "metavar": "FILE"}
_NAMES = {"nargs": "+", "metavar": "NAME"}
_FILE = {"type": Path, "metavar": "FILE"}
_FOLDER = {"type": Path, "metavar": "DIR"}


def _model_and_output(add: Callable[..., None]) -> None:
    add("--config", "a YAML file with flags' names as keys; flags override it", **_FILE)
    add("--model", "a folder or a hub id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add(
        "--calibrate",
        "choose the 4-bit codes by how this many training samples use each layer",
        type=_WHOLE,
        default=0,
    )
    add("--quantize-embeddings", "hold embedding tables in 4 bits too", **_SWITCH)
    add("--out", "the run's folder, which all nodes must share", default=Path("out"), **_FOLDER)
    add("--export", "what to write besides the adapter", nargs="+", choices=EXPORTS)
    add("--save-every", "steps between checkpoints; 0 for only the last", type=_WHOLE, default=100)
    add("--resume", "continue from the newest whole checkpoint in --out, if any", **_SWITCH)
    add(
        "--hang-timeout",
        "end the job when a rank keeps the others waiting this long; 0 for no watch",
        type=_REAL,
        default=600,
        metavar="SECONDS",
    )


def _data(add: Callable[..., None]) -> None:
    add(
        "--data",
        ".jsonl, .json, .csv, .tsv, .parquet or .txt files, folders of them, or a hub data set as "
        "OWNER/NAME[[:CONFIG]:SPLIT] (default: a small shipped sample)",
        **_FILES,
    )
    add("--eval-data", "held-out files, instead of a part of --data", **_FILES)
    add(
        "--eval-size",
        "samples to hold out: a count, or a fraction below 1 (default: 5%%, at most 500)",
        type=_REAL,
    )
    add(
        "--columns",
        "the data's own names for fields, such as prompt=query completion=reply",
        type=_column,
        nargs="+",
        metavar="FIELD=NAME",
    )
    add("--seq-len", "the most tokens in a sequence", type=_number(int, 2))
    add("--pack", "let samples share a sequence (default: yes)", default=True, **_CHOICE)
    add("--chat-template", "a Jinja file to replace the tokenizer's", **_FILE)
    add("--cache-dir", "where tokenized data is kept (default: ~/.cache/shardq)", **_FOLDER)
    add("--dry-run", "check the data, show a sample and exit; loads no weights", **_SWITCH)


def _training(add: Callable[..., None]) -> None:
    add("--epochs", "passes over the data (default: 3)", type=_REAL)
    add("--steps", "optimizer steps, instead of --epochs", type=_POSITIVE)
    add("--batch-size", "sequences in a step, over all ranks together", type=_POSITIVE)
    add("--lr", "AdamW's peak learning rate", type=_REAL)
    add("--warmup", "steps, or a fraction below 1, before cosine decay", type=_REAL, default=0.05)
    add("--weight-decay", "AdamW's weight decay", type=_REAL, default=0.0)
    add("--max-grad-norm", "clip gradients to this norm; 0 for never", type=_REAL, default=1.0)
    add("--optimizer", "8-bit state saves memory", choices=("adamw", "adamw-8bit"), default="adamw")
    add("--dpo-beta", "DPO's beta, for records with chosen and rejected", type=_REAL)
    add("--seed", "fixes the adapter, split and order", type=_number(int, 0, 2**32), default=0)


def _adapter(add: Callable[..., None]) -> None:
    add("--adapter", "continue from this PEFT adapter: a folder or a hub id", metavar="DIR")
    add("--lora-rank", "the adapter's rank", type=_POSITIVE, default=16)
    add("--expert-rank", "the rank on experts; 0 for none (default: --lora-rank)", type=_WHOLE)
    add("--lora-alpha", "the adapter's alpha (default: twice the rank)", type=_POSITIVE)
    add("--lora-targets", "layers to adapt (default: all-linear, experts included)", **_NAMES)
    add(
        "--lora-dropout",
        "the share of the adapter's inputs to drop",
        type=_number(float, 0, 1),
        default=0.0,
        metavar="X",
    )
    add("--dora", "also learn each output's magnitude", **_SWITCH)
    add("--rslora", "scale by alpha over the square root of the rank", **_SWITCH)
    add("--add-tokens", "new tokens, whose rows are trained", nargs="+", metavar="TOKEN")
    add("--train-modules", "modules to train whole, such as embed_tokens lm_head", **_NAMES)


def _memory_and_speed(add: Callable[..., None]) -> None:
    add(
        "--micro-batch-size",
        f"sequences that a rank runs at once (default: up to {MICRO_BATCH_TOKENS} tokens)",
        type=_POSITIVE,
    )
    add(
        "--dtype",
        "the compute type (default: bf16 on a GPU, fp16 on one without bf16, fp32 on a CPU)",
        choices=("bf16", "fp16", "fp32"),
    )
    add(
        "--compile",
        "replay fused blocks from CUDA graphs, and compile others (default: where it pays)",
        **_CHOICE,
    )
    add("--compute", "run the frozen weights' products in 8 bits: faster", choices=("int8",))
    add(
        "--activations",
        "keep as many as fit, keep all, recompute them from each block's input, or also offload "
        "that input to the host (default: auto on a GPU, keep on a CPU)",
        choices=("auto", "keep", "recompute", "offload"),
    )
    add("--cpu-offload", "keep weight shards and optimizer state on the host", **_SWITCH)
    add("--shard-size", "HSDP: shard over groups of N ranks (default: all)", type=_POSITIVE)
    add(
        "--expert-parallel",
        "spread each layer's experts over N ranks, and send tokens to them",
        type=_POSITIVE,
        default=1,
    )
    add("--attention", "a transformers attention implementation, such as sdpa", metavar="NAME")
    add(
        "--plan",
        "print memory and traffic per rank on this many GPUs and exit; reads only the config",
        type=_POSITIVE,
        metavar="GPUS",
    )


def _reporting(add: Callable[..., None]) -> None:
    add("--eval-every", "steps between evaluations; 0 for start and end", type=_WHOLE, default=100)
    add("--sample-tokens", "tokens to generate at each evaluation", type=_WHOLE, default=24)
    add("--sample-prompts", "held-out prompts to generate for", type=_WHOLE, default=3)
    add("--prompts", "a file of prompts to generate for instead", **_FILE)
    add("--tensorboard", "also log to OUT/tensorboard", **_SWITCH)
    add("--wandb", "also log to Weights & Biases, as its WANDB_* variables say", **_SWITCH)


_SECTIONS = {
    "model and output": _model_and_output,
    "data": _data,
    "training": _training,
    "the adapter": _adapter,
    "memory and speed": _memory_and_speed,
    "reporting": _reporting,
}
