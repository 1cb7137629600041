"""The command's flags."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardq.data.records import FIELDS
from shardq.data.values import field_name

SAMPLE = Path(__file__).with_name("sample.jsonl")
EXPORTS = ("adapter", "merged", "bitsandbytes")
_DEFAULTS = {"seq_len": 2048, "batch_size": 8, "lr": 2e-4}
# The shipped sample is a demonstration that has to finish on a laptop.
_SAMPLE_DEFAULTS = {"seq_len": 256, "batch_size": 2, "lr": 1e-3}
_MICRO_BATCH_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags, whose help explains them. `fit_model` and `fit_hardware` fill in the blanks."""

    model: str
    out: Path
    export: tuple[str, ...]
    save_every: int
    resume: bool

    data: tuple[str, ...]
    eval_data: tuple[str, ...] | None = None
    eval_size: float | None = None
    columns: tuple[tuple[str, str], ...] = ()
    seq_len: int
    pack: bool
    chat_template: Path | None = None
    cache_dir: Path
    dry_run: bool

    epochs: float
    steps: int | None = None
    batch_size: int
    lr: float
    warmup: float
    weight_decay: float
    max_grad_norm: float
    lora_rank: int
    lora_alpha: int
    lora_targets: tuple[str, ...] | None = None
    seed: int

    compile: bool | None = None
    compute: str | None = None
    cpu_offload: bool
    attention: str | None = None
    plan: int | None = None

    eval_every: int
    sample_tokens: int
    tensorboard: bool

    micro_batch_size: int = 0
    dtype: str = ""
    activations: str = ""
    shard_size: int = 0
    seq_len_given: bool = False
    context: float = math.inf  # The positions that the model was made for.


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun [--nproc-per-node N] -m shardq.finetune",
        usage="%(prog)s [options]",
        description="Fine-tune a Hugging Face language model with LoRA on 4-bit sharded weights.",
        allow_abbrev=False,
    )
    positive, whole, real = _number(int, 1), _number(int, 0), _number(float, 0)

    def section(title: str) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(flag: str, text: str, **settings: Any) -> None:
            name = flag[2:].replace("-", "_")
            if name in _DEFAULTS:
                text += f" (default: {_DEFAULTS[name]}; {_SAMPLE_DEFAULTS[name]} for the sample)"
            elif "default" in settings:
                text += " (default: %(default)s)"
            if "type" in settings:
                settings.setdefault("metavar", "X" if settings["type"] is real else "N")
            group.add_argument(flag, help=text, **settings)

        return add

    switch = {"action": "store_true"}
    files = {"nargs": "+", "metavar": "FILE"}
    folder = {"type": Path, "metavar": "DIR"}

    add = section("model and output")
    add("--model", "a folder or a hub id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--out", "the run's folder, which all nodes must share", default="out", **folder)
    add("--export", "what to write besides the adapter", nargs="+", choices=EXPORTS)
    add("--save-every", "steps between checkpoints; 0 for only the last", type=whole, default=100)
    add("--resume", "continue from the newest whole checkpoint in --out, if any", **switch)

    add = section("data")
    add(
        "--data",
        ".jsonl, .json, .csv, .tsv, .parquet or .txt files, folders of them, or a hub data set as "
        "OWNER/NAME[[:CONFIG]:SPLIT] (default: a small shipped sample)",
        **files,
    )
    add("--eval-data", "held-out files, instead of a part of --data", **files)
    add(
        "--eval-size",
        "samples to hold out: a count, or a fraction below 1 (default: 5%%, at most 500)",
        type=real,
    )
    add(
        "--columns",
        "the data's own names for fields, such as prompt=query completion=reply",
        type=_column,
        nargs="+",
        metavar="FIELD=NAME",
    )
    add("--seq-len", "the most tokens in a sequence", type=_number(int, 2))
    add("--no-pack", "put one sample in each sequence", dest="pack", action="store_false")
    add("--chat-template", "a Jinja file to replace the tokenizer's", type=Path, metavar="FILE")
    add("--cache-dir", "where tokenized data is kept (default: ~/.cache/shardq)", **folder)
    add("--dry-run", "check the data, show a sample and exit; loads no weights", **switch)

    add = section("training")
    add("--epochs", "passes over the data (default: 3)", type=real)
    add("--steps", "optimizer steps, instead of --epochs", type=positive)
    add("--batch-size", "sequences in a step, over all ranks together", type=positive)
    add("--lr", "AdamW's peak learning rate", type=real)
    add("--warmup", "steps, or a fraction below 1, before cosine decay", type=real, default=0.05)
    add("--weight-decay", "AdamW's weight decay", type=real, default=0.0)
    add("--max-grad-norm", "clip gradients to this norm; 0 for never", type=real, default=1.0)
    add("--lora-rank", "the adapter's rank", type=positive, default=16)
    add("--lora-alpha", "the adapter's alpha (default: twice the rank)", type=positive)
    add("--lora-targets", "layers to adapt (default: all linear ones)", nargs="+", metavar="NAME")
    add("--seed", "fixes the adapter, split and order", type=_number(int, 0, 2**32), default=0)

    add = section("memory and speed")
    add(
        "--micro-batch-size",
        f"sequences that a rank runs at once (default: up to {_MICRO_BATCH_TOKENS} tokens)",
        type=positive,
    )
    add(
        "--dtype",
        "the compute type (default: bf16 on a GPU, fp16 on one without bf16, fp32 on a CPU)",
        choices=("bf16", "fp16", "fp32"),
    )
    add(
        "--compile",
        "replay fused blocks from CUDA graphs, and compile others (default: where it pays)",
        action=argparse.BooleanOptionalAction,
    )
    add("--compute", "run the frozen weights' products in 8 bits: faster", choices=("int8",))
    add(
        "--activations",
        "keep as many as fit, keep all, recompute them from each block's input, or also offload "
        "that input to the host (default: auto on a GPU, keep on a CPU)",
        choices=("auto", "keep", "recompute", "offload"),
    )
    add("--cpu-offload", "keep weight shards and optimizer state on the host", **switch)
    add("--shard-size", "HSDP: shard over groups of N ranks (default: all)", type=positive)
    add("--attention", "a transformers attention implementation, such as sdpa", metavar="NAME")
    add(
        "--plan",
        "print memory and traffic per rank on this many GPUs and exit; reads only the config",
        type=positive,
        metavar="GPUS",
    )

    add = section("reporting")
    add("--eval-every", "steps between evaluations; 0 for start and end", type=whole, default=100)
    add("--sample-tokens", "tokens to generate before and after training", type=whole, default=24)
    add("--tensorboard", "also log to OUT/tensorboard", **switch)
    return parser


def parse(arguments: Sequence[str] | None = None) -> Options:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.steps is not None and options.epochs is not None:
        parser.error("give --steps or --epochs, not both")
    if options.eval_data and options.eval_size is not None:
        parser.error("give --eval-data or --eval-size, not both")
    if len(dict(options.columns or ())) < len(options.columns or ()):
        parser.error("--columns names a field twice; give each field one name")
    if options.epochs == 0:
        parser.error("--epochs must be above 0")
    defaults = _DEFAULTS if options.data or options.plan else _SAMPLE_DEFAULTS
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardq"
    values: dict[str, Any] = {
        **defaults,
        "data": (str(SAMPLE),),
        "epochs": 3,
        "lora_alpha": 2 * options.lora_rank,
        "cache_dir": cache,
        "seq_len_given": options.seq_len is not None,
    }
    for name, value in vars(options).items():
        if value is not None:
            values[name] = tuple(value) if isinstance(value, list) else value
    values["export"] = tuple(dict.fromkeys(["adapter", *(options.export or [])]))
    return Options(**values)


def fit_model(options: Options, positions: int | None) -> Options:
    """Keep sequences within the positions that the model was made for."""
    if not positions or positions < 0:
        return options
    if options.seq_len_given and options.seq_len > positions:
        raise ValueError(
            f"--seq-len {options.seq_len} is more than the {positions} positions of {options.model}"
        )
    return replace(options, context=positions, seq_len=min(options.seq_len, positions))


def fit_hardware(options: Options, world_size: int, gpu: bool, bf16: bool = True) -> Options:
    """Fill in the defaults that depend on the hardware."""
    shard_size = options.shard_size or world_size
    if world_size % shard_size:
        raise ValueError(f"--shard-size {shard_size} must divide the number of ranks, {world_size}")
    share = math.ceil(options.batch_size / world_size)
    most = options.micro_batch_size or max(_MICRO_BATCH_TOKENS // options.seq_len, 1)
    return replace(
        options,
        dtype=options.dtype or (("bf16" if bf16 else "fp16") if gpu else "fp32"),
        activations=options.activations or ("auto" if gpu else "keep"),
        shard_size=shard_size,
        # Equal parts need no more passes than full ones, and less memory.
        micro_batch_size=math.ceil(share / math.ceil(share / most)),
    )
