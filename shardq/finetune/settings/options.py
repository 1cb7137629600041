"""Every setting, declared once. The flags, configs and `run.json` follow from these fields."""

# ruff: noqa: RUF009 (these calls make fields)
from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from shardq._exports import FORMATS
from shardq.finetune.settings import flags
from shardq.finetune.settings.kinds import (
    Choice,
    Column,
    Function,
    Kind,
    Location,
    Number,
    Setting,
    Switch,
    Token,
    flag,
    section,
)
from shardq.finetune.settings.share import DataShare
from shardq.format import SERVED

SAMPLE = Path(__file__).parents[1] / "sample.jsonl"
PROBLEMS = SAMPLE.with_name("problems.jsonl")  # The sample for --reward.
EXPORTS = tuple(FORMATS)
MICRO_BATCH_TOKENS = 4096
RUN_VERSION = 4
TABLES = ("nf4", *SERVED)
_USAGE = """shardq [options], or torchrun [--nproc-per-node N] -m shardq.finetune [options]
       shardq {export,chat,eval} ADAPTER [options]"""
_DESCRIPTION = (
    "Fine-tune a Hugging Face model with LoRA on 4-bit sharded weights. The subcommands take the "
    "adapter or the folder of a run, and each has its own --help."
)
_ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_size"))

_WHOLE, _POSITIVE, _REAL = Number(int), Number(int, 1), Number(float)
_SWITCH, _NAME = Switch(), Kind()
_FILE, _FOLDER, _SOURCE = Location("FILE"), Location("DIR"), Location("FILE", str)
_MOST_RANK = 1 << 16
_PROMPT_TOKENS = 1024  # What the default --seq-len leaves for a prompt, at least.

_output = section("model and output")
_data = section("data")
_training = section("training")
_replies = section(
    "sampling, with --reward or --teacher", needs=("reward", "teacher"), defines_run_since=4
)
_reward = section("reinforcement learning", needs=("reward",), defines_run_since=4)
_teacher = section("distillation", needs=("teacher",), defines_run_since=4)
_adapter = section("the adapter")
_speed = section("memory and speed")
_report = section("reporting")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`build`, `fit_model` and `fit_hardware` fill in the defaults that depend on other things."""

    config: Path | None = _output(
        "a YAML file with flags' names as keys; flags override it", _FILE, repeated="never"
    )
    model: str = _output(
        "a folder or a hub id; with --adapter, the default is that adapter's base",
        Location("MODEL", str),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        defines_run_since=1,
    )
    table: str = _output(
        "the 16 values of a 4-bit weight; with a server's own, it serves the very base that was "
        "trained on (default: nf4, or that of --adapter)",
        Choice(*TABLES),
        "nf4",
        defines_run_since=4,
    )
    calibrate: int = _output(
        "choose the 4-bit codes by how this many training samples use each layer",
        _WHOLE,
        0,
        defines_run_since=2,
    )
    quantize_embeddings: bool = _output(
        "hold embedding tables in 4 bits too", _SWITCH, False, defines_run_since=2
    )
    out: Path = _output("the run's folder, which all nodes must share", _FOLDER, Path("out"))
    export: tuple[str, ...] = _output(
        "what to write besides the adapter", Choice(*EXPORTS), (), many=True
    )
    save_every: int = _output("steps between checkpoints; 0 for only the last", _WHOLE, 100)
    resume: bool = _output(
        "continue the run in --out, if any, with its own settings for those left out",
        _SWITCH,
        False,
        repeated="never",
    )
    hang_timeout: float = _output(
        "end the job when a rank keeps the others waiting this long; 0 for no watch",
        Number(float, below=math.inf, metavar="SECONDS"),
        600,
    )

    data: tuple[str, ...] = _data(
        ".jsonl, .json, .csv, .tsv, .parquet or .txt files, folders of them, or a hub data set as "
        "OWNER/NAME[[:CONFIG]:SPLIT] (default: a small shipped sample)",
        _SOURCE,
        (str(SAMPLE),),
        many=True,
        in_fingerprint=True,
    )
    data_weights: tuple[float, ...] = _data(
        "for each name after --data, how often an epoch holds its samples, such as 3 0.5",
        Number(float, below=1000, zero=False),
        (),
        many=True,
        defines_run_since=3,
    )
    eval_data: tuple[str, ...] | None = _data(
        "held-out files, instead of a part of --data; each gets a loss",
        _SOURCE,
        many=True,
        in_fingerprint=True,
    )
    eval_size: float | None = _data(
        "samples to hold out: a count, or a fraction below 1 (default: 5%, at most 500)",
        _REAL,
        in_fingerprint=True,
    )
    columns: tuple[tuple[str, str], ...] = _data(
        "the data's own names for fields, such as prompt=query completion=reply",
        Column(),
        (),
        many=True,
        in_fingerprint=True,
    )
    txt: str = _data(
        "whether each line of a .txt file is a text, or the file is one document",
        Choice("lines", "document"),
        "lines",
        in_fingerprint=True,
    )
    disliked: str | None = _data(
        "what to do with answers whose label is false, as in KTO's data (default: refuse)",
        Choice("refuse", "skip", "learn"),
        in_fingerprint=True,
    )
    seq_len: int = _data(
        "the most tokens in a sequence",
        Number(int, 2),
        2048,
        sample_default=256,
        defines_run_since=1,
    )
    pack: bool = _data(
        "let samples share a sequence (default: yes)", _SWITCH, True, defines_run_since=1
    )
    chat_template: Path | None = _data(
        "a Jinja file to replace the tokenizer's", _FILE, in_fingerprint=True
    )
    cache_dir: Path = _data(
        "where tokenized data is kept (default: ~/.cache/shardq)", _FOLDER, repeated="never"
    )
    dry_run: bool = _data(
        "check the data, show a sample and exit; loads no weights", _SWITCH, False, repeated="never"
    )

    epochs: float = _training(
        "passes over the data (default: 3; 1 for the sample of --reward)",
        Number(float, below=1e9, zero=False),
    )
    steps: int | None = _training("optimizer steps, instead of --epochs", _POSITIVE)
    early_stopping: int = _training(
        "stop after this many evaluations with no better held-out result; 0 for never", _WHOLE, 0
    )
    batch_size: int = _training(
        "sequences in a step, or prompts to sample replies for, over all ranks together",
        _POSITIVE,
        8,
        sample_default=2,
        defines_run_since=1,
    )
    lr: float = _training(
        "AdamW's peak learning rate (default: 2e-4; 1e-5 with --reward; more for the samples)",
        _REAL,
        2e-4,
        sample_default=1e-3,
        defines_run_since=1,
    )
    warmup: float = _training(
        "steps, or a fraction below 1, in which the rate rises", _REAL, 0.05, defines_run_since=1
    )
    schedule: str = _training(
        "the rate after the warm-up: a cosine to a tenth, a line to zero, or constant",
        Choice("cosine", "linear", "constant"),
        "cosine",
        defines_run_since=3,
    )
    weight_decay: float = _training("AdamW's weight decay", _REAL, 0.0, defines_run_since=1)
    max_grad_norm: float = _training(
        "clip gradients to this norm; 0 for never",
        Number(float, below=math.inf),
        1.0,
        defines_run_since=1,
    )
    optimizer: str = _training(
        "8-bit state saves memory", Choice("adamw", "adamw-8bit"), "adamw", defines_run_since=2
    )
    dpo_beta: float | None = _training(
        "DPO's beta, for records with chosen and rejected",
        Number(float, zero=False),
        defines_run_since=2,
    )
    seed: int = _training(
        "fixes the adapter, split and order", Number(int, below=2**32), 0, defines_run_since=1
    )

    reward: tuple[str, ...] = _reward(
        "learn by GRPO from these functions, which have TRL's signature: FILE.py:NAME, "
        "MODULE:NAME, or final_answer, which compares a reply with the column `answer`",
        Function(),
        (),
        many=True,
        in_fingerprint=True,
        defines_run_since=None,
    )
    reward_weights: tuple[float, ...] = _reward(
        "what each function counts for (default: 1)", Number(float, -(10**6)), (), many=True
    )
    reward_timeout: float = _reward(
        "end the job when scoring a rank's replies takes this long; 0 for never",
        Number(float, below=1e6, metavar="SECONDS"),
        300,
        defines_run_since=None,
    )
    grpo_loss: str = _reward(
        "the mean over all tokens; over each reply first; over --max-new-tokens for each reply; "
        "or as grpo, with one ratio for a reply",
        Choice("dapo", "grpo", "dr-grpo", "gspo"),
        "dapo",
    )
    scale_rewards: str | None = _reward(
        "whose spread of rewards to divide by (default: group; none for dr-grpo)",
        Choice("group", "batch", "none"),
    )
    kl_beta: float = _reward("the weight of the KL from the model as the run began", _REAL, 0.0)
    mask_cut_off: bool = _reward(
        "learn nothing from replies that reach --max-new-tokens", _SWITCH, False
    )
    iterations: int = _reward("steps that learn from the same replies", _POSITIVE, 1)
    clip: tuple[float, ...] = _reward(
        "how far a ratio may fall and rise in those steps: one number or two (default: 0.2; "
        "3e-4 4e-4 for gspo)",
        Number(float, zero=False),
        (),
        many=True,
    )
    sampler_correction: str = _reward(
        "weight each token, or each reply, by its probability in the step over that in the sampler",
        Choice("token", "reply", "none"),
        "token",
    )

    teacher: str | None = _teacher(
        "learn this model's distribution at each token: a folder or a hub id",
        Location("MODEL", str),
        in_fingerprint=True,
        defines_run_since=None,
    )
    teacher_bits: str | None = _teacher(
        "for the teacher's weights (default: 4; 16 if it is --model itself)", Choice("4", "16")
    )
    teacher_kl: str | None = _teacher(
        "KL(teacher || student), or the reverse (default: reverse on the student's own replies, "
        "forward on the data's answers)",
        Choice("forward", "reverse"),
    )

    generations: int | None = _replies(
        "replies to sample for each prompt (default: 8 with --reward; with --teacher 1, or 0 if "
        "the data has answers)",
        _WHOLE,
    )
    max_new_tokens: int = _replies("the longest reply", _POSITIVE, 512, sample_default=48)
    temperature: float = _replies("for sampling, and for the loss", Number(float, zero=False), 1.0)

    adapter: str | None = _adapter(
        "continue from this PEFT adapter: a folder or a hub id",
        Location("DIR", str),
        in_fingerprint=True,
    )
    lora_rank: int = _adapter(
        "the adapter's rank",
        Number(int, 1, _MOST_RANK),
        16,
        defines_run_since=1,
        shapes_adapter=True,
    )
    expert_rank: int | None = _adapter(
        "the rank on experts; 0 for none (default: --lora-rank)",
        Number(int, 0, _MOST_RANK),
        defines_run_since=2,
        shapes_adapter=True,
    )
    lora_alpha: int = _adapter(
        "the adapter's alpha (default: twice the rank)",
        _POSITIVE,
        0,
        defines_run_since=1,
        shapes_adapter=True,
    )
    lora_targets: tuple[str, ...] | None = _adapter(
        "layers to adapt (default: all-linear, experts included)",
        _NAME,
        many=True,
        defines_run_since=1,
        shapes_adapter=True,
    )
    lora_dropout: float = _adapter(
        "the share of the adapter's inputs to drop",
        Number(float, below=1),
        0.0,
        defines_run_since=2,
    )
    dora: bool = _adapter(
        "also learn each output's magnitude",
        _SWITCH,
        False,
        defines_run_since=2,
        shapes_adapter=True,
    )
    rslora: bool = _adapter(
        "scale by alpha over the square root of the rank",
        _SWITCH,
        False,
        defines_run_since=2,
        shapes_adapter=True,
    )
    add_tokens: tuple[str, ...] = _adapter(
        "new tokens, whose rows are trained",
        Token(),
        (),
        many=True,
        defines_run_since=2,
        shapes_adapter=True,
    )
    train_modules: tuple[str, ...] = _adapter(
        "modules to train whole, such as embed_tokens lm_head",
        _NAME,
        (),
        many=True,
        defines_run_since=2,
        shapes_adapter=True,
    )

    micro_batch_size: int = _speed(
        f"sequences that a rank runs at once (default: up to {MICRO_BATCH_TOKENS} tokens)",
        _POSITIVE,
        0,
        repeated="if given",
    )
    dtype: str = _speed(
        "the compute type (default: bf16 on a GPU, fp16 on one without bf16, fp32 on a CPU)",
        Choice("bf16", "fp16", "fp32"),
        "",
        defines_run_since=1,
    )
    compile: bool | None = _speed(
        "replay fused blocks from CUDA graphs, and compile others (default: where it pays)", _SWITCH
    )
    compute: str | None = _speed(
        "run the frozen weights' products in 8 bits: faster", Choice("int8")
    )
    activations: str = _speed(
        "keep as many as fit, keep all, recompute them from each block's input, or also offload "
        "that input to the host (default: auto on a GPU, keep on a CPU)",
        Choice("auto", "keep", "recompute", "offload"),
        "",
        repeated="if given",
    )
    cpu_offload: bool = _speed("keep weight shards and optimizer state on the host", _SWITCH, False)
    shard_size: int = _speed(
        "HSDP: shard over groups of N ranks (default: all)", _POSITIVE, 0, repeated="if given"
    )
    expert_parallel: int = _speed(
        "spread each layer's experts over N ranks, and send tokens to them", _POSITIVE, 1
    )
    context_parallel: int = _speed(
        "split each sequence's tokens over N ranks, for samples too long for one", _POSITIVE, 1
    )
    attention: str | None = _speed(
        "transformers' attention implementation, off the fast path", _NAME
    )
    plan: int | None = _speed(
        "print memory and traffic per rank on this many GPUs and exit; reads only the config",
        Number(int, 1, metavar="GPUS"),
        repeated="never",
    )

    eval_every: int = _report("steps between evaluations; 0 for start and end", _WHOLE, 100)
    sample_tokens: int = _report("tokens to generate at each evaluation", _WHOLE, 24)
    sample_prompts: int = _report("held-out prompts to generate for", _WHOLE, 3)
    prompts: Path | None = _report("a file of prompts to generate for instead", _FILE)
    tensorboard: bool = _report("also log to OUT/tensorboard", _SWITCH, False)
    wandb: bool = _report(
        "also log to Weights & Biases, as its WANDB_* variables say", _SWITCH, False
    )

    given: frozenset[str] = frozenset()  # The names that the user set, by flag or in the config.
    places: Mapping[str, str] = field(default_factory=dict, compare=False)  # Of a config's keys.
    first_version: int = RUN_VERSION  # The run keeps the behaviour of the version that began it.
    revision: str | None = None  # The hub's commit of `model`, if an adapter records one.
    new_tokens: tuple[int, ...] = ()  # The ids of `add_tokens`.
    context: float = math.inf  # The positions that the model was made for.

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a sequence runs: one of preferences has two rows."""
        return self.seq_len * (1 if self.dpo_beta is None else 2)

    @property
    def step_sequences(self) -> int:
        """The most sequences in a step."""
        return self.batch_size * (self.generations or 1)

    @property
    def step_contents(self) -> str:
        if self.generations:
            replies = "replies" if self.generations > 1 else "reply"
            return f"{self.batch_size} prompts x {self.generations} {replies}"
        return f"{self.batch_size} sequences"

    @property
    def has_reference(self) -> bool:
        return bool(self.dpo_beta or self.kl_beta)

    def uses(self, name: str) -> bool:
        """Whether the setting `name` has a meaning in this run."""
        needs = SETTINGS[name].needs
        return not needs or any(getattr(self, other) for other in needs)


SETTINGS: dict[str, Setting] = {
    f.name: f.metadata["setting"] for f in fields(Options) if f.metadata
}
ADAPTER_SHAPE = tuple(name for name, setting in SETTINGS.items() if setting.shapes_adapter)


def parse(arguments: Sequence[str] | None = None) -> Options:
    parser = flags.parser_for(SETTINGS, _USAGE, _DESCRIPTION)
    try:
        given = flags.read(parser, arguments, flags.spellings(SETTINGS))
        if (path := given.pop("config", None)) is None:
            return build(given)
        from shardq.finetune.settings import config  # --help works without PyYAML.

        stored = config.read(path, SETTINGS, overridden_by(given))
        return build(stored.values | given, stored.places)
    except ValueError as error:
        parser.error(str(error))


def overridden_by(given: Collection[str]) -> set[str]:
    """The settings that a config no longer has a say in."""
    return {*given, *(name for pair in _ALTERNATIVES if set(pair) & set(given) for name in pair)}


def build(given: Mapping[str, Any], places: Mapping[str, str] | None = None) -> Options:
    values: dict[str, Any] = {
        "epochs": 3,
        "cache_dir": Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardq",
    }
    if given.get("reward"):
        values |= {"generations": 8, "lr": 1e-5}
    if given.get("reward") or given.get("teacher"):
        longest = given.get("max_new_tokens", Options.max_new_tokens)
        values["seq_len"] = max(Options.seq_len, longest + _PROMPT_TOKENS)
    if not given.keys() & {"data", "plan"}:
        values |= {name: s.sample_default for name, s in SETTINGS.items() if s.sample_default}
        if given.get("reward"):
            values |= {"data": (str(PROBLEMS),), "lr": 1e-4, "epochs": 1}
    values |= {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    values["export"] = tuple(dict.fromkeys(["adapter", *given.get("export", ())]))
    values.setdefault("lora_alpha", 2 * values.get("lora_rank", Options.lora_rank))
    options = Options(**values, given=frozenset(given), places=places or {})
    _check(options)
    return options


def _check(options: Options) -> None:
    for one, other in _ALTERNATIVES:
        if options.given >= {one, other}:
            raise ValueError(f"give {flag(one)} or {flag(other)}, not both")
    if len(dict(options.columns)) < len(options.columns):
        raise ValueError("--columns names a field twice; give each field one name")
    if options.data_weights and len(options.data_weights) != len(options.data):
        raise ValueError(
            f"--data has {len(options.data)} names, and --data-weights {len(options.data_weights)} "
            "numbers; give one for each"
        )
    if options.early_stopping and not options.eval_every:
        raise ValueError("--early-stopping counts evaluations, so --eval-every must be above 0")


def check_objective(options: Options) -> None:
    """Not part of `build`, since --resume may yet supply the settings that others need."""
    chosen = [flag(name) for name in ("dpo_beta", "reward", "teacher") if getattr(options, name)]
    if len(chosen) > 1:
        raise ValueError(f"give {chosen[0]} or {chosen[1]}, not both")
    for name in sorted(options.given):
        if not options.uses(name):
            needed = " or ".join(map(flag, SETTINGS[name].needs))
            raise ValueError(f"{flag(name)} has no effect without {needed}; add that, or remove it")
    if options.reward and (options.generations or 0) < 2:
        raise ValueError(
            f"--generations is {options.generations}, but --reward compares the replies to a "
            "prompt with each other; give at least 2"
        )
    if options.reward_weights and len(options.reward_weights) != len(options.reward):
        raise ValueError(
            f"--reward has {len(options.reward)} functions, and --reward-weights "
            f"{len(options.reward_weights)} numbers; give one for each"
        )
    if len(options.clip) > 2:
        raise ValueError(f"--clip has {len(options.clip)} numbers; give one, or a low and a high")


def check_room(options: Options) -> None:
    if options.generations and options.max_new_tokens >= options.seq_len:
        longer = ", or raise --seq-len" * (options.seq_len < options.context)
        raise ValueError(
            f"--max-new-tokens {options.max_new_tokens} leaves no room for a prompt in a sequence "
            f"of {options.seq_len} tokens; lower it{longer}"
        )


def fit_model(options: Options, positions: int | None) -> Options:
    """Keep sequences within the positions that the model was made for."""
    if not positions or positions < 0:
        return options
    if "seq_len" in options.given and options.seq_len > positions:
        raise ValueError(
            f"--seq-len {options.seq_len} is more than the {positions} positions of {options.model}"
        )
    return replace(options, context=positions, seq_len=min(options.seq_len, positions))


def fit_hardware(options: Options, world_size: int, gpu: bool, bf16: bool = True) -> Options:
    """Fill in the defaults that depend on the hardware."""
    shard_size = options.shard_size or world_size
    if world_size % shard_size:
        raise ValueError(f"--shard-size {shard_size} must divide the number of ranks, {world_size}")
    if shard_size % options.expert_parallel:
        raise ValueError(
            f"--expert-parallel {options.expert_parallel} must divide the number of ranks that "
            f"the model is sharded over, {shard_size}"
        )
    degree = options.context_parallel
    if world_size % degree:
        raise ValueError(
            f"--context-parallel {degree} must divide the number of ranks, {world_size}"
        )
    if degree % options.expert_parallel and options.expert_parallel % degree:
        raise ValueError(
            f"--context-parallel is {degree} and --expert-parallel {options.expert_parallel}; make "
            "one a multiple of the other"
        )
    share = math.ceil(options.step_sequences / DataShare.of(options, world_size).size)
    most = options.micro_batch_size or max(
        degree * MICRO_BATCH_TOKENS // options.sequence_tokens, 1
    )
    return replace(
        options,
        dtype=options.dtype or (("bf16" if bf16 else "fp16") if gpu else "fp32"),
        activations=options.activations or ("auto" if gpu else "keep"),
        shard_size=shard_size,
        # Equal parts need no more passes than full ones, and less memory.
        micro_batch_size=math.ceil(share / math.ceil(share / most)),
    )
