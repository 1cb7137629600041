"""What the flags and the config file add up to."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardq.finetune.settings.flags import DEFAULTS, MICRO_BATCH_TOKENS, SAMPLE_DEFAULTS, Flags

SAMPLE = Path(__file__).parents[1] / "sample.jsonl"
_ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_size"))
# What a stored adapter decides.
ADAPTER_SHAPE = (
    *("lora_rank", "expert_rank", "lora_alpha", "lora_targets", "dora", "rslora"),
    *("add_tokens", "train_modules"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags, whose help explains them. `fit_model` and `fit_hardware` fill in the blanks."""

    model: str
    calibrate: int
    quantize_embeddings: bool
    out: Path
    export: tuple[str, ...]
    save_every: int
    resume: bool
    hang_timeout: float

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
    optimizer: str
    dpo_beta: float | None = None
    seed: int

    adapter: str | None = None
    lora_rank: int
    expert_rank: int | None = None
    lora_alpha: int
    lora_targets: tuple[str, ...] | None = None
    lora_dropout: float
    dora: bool
    rslora: bool
    add_tokens: tuple[str, ...] = ()
    train_modules: tuple[str, ...] = ()

    compile: bool | None = None
    compute: str | None = None
    cpu_offload: bool
    expert_parallel: int
    attention: str | None = None
    plan: int | None = None

    eval_every: int
    sample_tokens: int
    sample_prompts: int
    prompts: Path | None = None
    tensorboard: bool
    wandb: bool

    micro_batch_size: int = 0
    dtype: str = ""
    activations: str = ""
    shard_size: int = 0
    given: frozenset[str] = frozenset()  # The names that the user set, by flag or in the config.
    first_version: int = 2  # The run folder's version when the run began, whose ways it keeps.
    new_tokens: tuple[int, ...] = ()  # The ids of `add_tokens`.
    context: float = math.inf  # The positions that the model was made for.

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a sequence runs: one of preferences has two rows."""
        return self.seq_len * (1 if self.dpo_beta is None else 2)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse(arguments: Sequence[str] | None = None) -> Options:
    flags = Flags()
    given = vars(flags.parser.parse_args(arguments))
    try:
        if "config" in given:
            given = _over_config(given, flags)
        _check(given)
    except ValueError as error:
        flags.parser.error(str(error))
    values: dict[str, Any] = {
        **flags.defaults,
        **(DEFAULTS if given.keys() & {"data", "plan"} else SAMPLE_DEFAULTS),
        "data": (str(SAMPLE),),
        "epochs": 3,
        "cache_dir": Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardq",
        **{name: tuple(v) if isinstance(v, list) else v for name, v in given.items()},
        "export": tuple(dict.fromkeys(["adapter", *given.get("export", ())])),
    }
    values.setdefault("lora_alpha", 2 * values["lora_rank"])
    return Options(**values, given=frozenset(given))


def _over_config(given: dict[str, Any], flags: Flags) -> dict[str, Any]:
    from shardq.finetune.settings import config

    stored = config.read(given.pop("config"), flags.actions)
    overridden = {name for pair in _ALTERNATIVES if given.keys() & pair for name in pair}
    return {name: value for name, value in stored.items() if name not in overridden} | given


def _check(given: dict[str, Any]) -> None:
    for one, other in _ALTERNATIVES:
        if one in given and other in given:
            raise ValueError(f"give {flag(one)} or {flag(other)}, not both")
    if len(dict(given.get("columns", ()))) < len(given.get("columns", ())):
        raise ValueError("--columns names a field twice; give each field one name")
    for name in ("epochs", "dpo_beta"):
        if given.get(name) == 0:
            raise ValueError(f"{flag(name)} must be above 0")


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
    share = math.ceil(options.batch_size / world_size)
    most = options.micro_batch_size or max(MICRO_BATCH_TOKENS // options.sequence_tokens, 1)
    return replace(
        options,
        dtype=options.dtype or (("bf16" if bf16 else "fp16") if gpu else "fp32"),
        activations=options.activations or ("auto" if gpu else "keep"),
        shard_size=shard_size,
        # Equal parts need no more passes than full ones, and less memory.
        micro_batch_size=math.ceil(share / math.ceil(share / most)),
    )
