"""What the flags mean for the adapter: a new one, or the one that --adapter names."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from transformers import AutoModelForCausalLM

from shardq.finetune.settings.kinds import flag
from shardq.finetune.settings.options import ADAPTER_SHAPE, Options
from shardq.hf import tree
from shardq.hf.adapters import targets
from shardq.hf.adapters.stored_adapter import StoredAdapter, token_ids
from shardq.hf.load import classes, hub
from shardq.hf.load.build import dense_model
from shardq.quantize import convert

_ALTUP = ("correction_coefs", "prediction_coefs", "modality_router")
_TASK = "CAUSAL_LM"


@dataclass(frozen=True)
class Adapter:
    """With the class and the vocabulary of the model that it goes on."""

    config: LoraConfig
    auto_class: Any
    vocab_size: int | None = None  # None if it is the checkpoint's.
    notes: tuple[str, ...] = ()


def adapter_for(options: Options, config: Any) -> Adapter:
    if options.first_version == 1 and not options.adapter:
        return _as_in_version_1(options, config)
    kind = classes.default_class(config, LoraConfig(task_type=_TASK))
    stock = dense_model(config, None, auto_class=kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if options.adapter:
            lora, size = _stored(options, stock)
        else:
            lora, needed = _new(options, stock), max(options.new_tokens, default=0) + 1
            size = needed if needed > config.get_text_config().vocab_size else None
    return Adapter(lora, kind, size, tuple(str(warning.message) for warning in caught))


def packs_altup(options: Options, config: Any) -> bool:
    """Runs of earlier versions quantized and adapted Gemma 3n's AltUp layers, and go on so."""
    return options.first_version < 3 and config.get_text_config().model_type == "gemma3n_text"


def stored_folder(source: str) -> str:
    return hub.fetch_adapter(source, hub.HubOptions(), collective=False)


def _new(options: Options, stock: Any) -> LoraConfig:
    for target in options.lora_targets or ():
        if options.new_tokens and any(
            f".{n}".endswith(f".{target}") for n in tree.end_names(stock)
        ):
            raise ValueError(
                f"--add-tokens trains rows of {target}, which then takes no adapter; remove it "
                "from --lora-targets, or train it whole with --train-modules"
            )
    names = options.lora_targets
    if packs_altup(options, stock.config) and targets.ALL_LINEAR in (names or [targets.ALL_LINEAR]):
        names = (*(names or [targets.ALL_LINEAR]), *_ALTUP)
    return targets.lora_config(
        stock,
        names,
        expert_rank=options.expert_rank,
        tokens=options.new_tokens,
        modules=options.train_modules,
        task_type=_TASK,
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        use_dora=options.dora,
        use_rslora=options.rslora,
    )


def _stored(options: Options, stock: Any) -> tuple[LoraConfig, int | None]:
    assert options.adapter
    stored = StoredAdapter(stored_folder(options.adapter))
    stored.fit_(stock)
    lora = stored.config
    if lora.task_type not in (None, _TASK):
        raise ValueError(
            f"--adapter {options.adapter} is for the task {lora.task_type}, but the command "
            "trains models that write text; continue it with shardq.from_pretrained"
        )
    if given := [name for name in ADAPTER_SHAPE if name in options.given]:
        has, wants = _shape(lora), _shape(_new(options, stock))
        wants["add_tokens"] |= has["add_tokens"]
        if conflicts := [name for name in given if has[name] != wants[name]]:
            raise ValueError(
                f"{flag(conflicts[0])} is {getattr(options, conflicts[0])}, but --adapter "
                f"{options.adapter} keeps the shape that it has; leave that flag out, or start "
                "a new adapter on its merged export"
            )
    lora.task_type, lora.lora_dropout = _TASK, options.lora_dropout
    return lora, stored.vocab_size(stock)


def _shape(lora: LoraConfig) -> dict[str, Any]:
    """What each flag of ADAPTER_SHAPE has become in a config."""
    names = lora.target_modules or ()
    layers = {names} if isinstance(names, str) else set(names)
    stacks = set(lora.target_parameters or ())
    return {
        "lora_rank": lora.r,
        "expert_rank": {lora.rank_pattern.get(name, lora.r) for name in stacks},
        "lora_alpha": lora.lora_alpha,
        "lora_targets": layers | stacks,
        "dora": lora.use_dora,
        "rslora": lora.use_rslora,
        "add_tokens": set(token_ids(lora)),
        "train_modules": set(lora.modules_to_save or ()),
    }


def _as_in_version_1(options: Options, config: Any) -> Adapter:
    """Such runs have only the text model, and by default no adapter on fused experts."""
    stock = dense_model(config, None, auto_class=AutoModelForCausalLM)
    weights = {name: getattr(module, key).dim() for module, key, name in convert.targets(stock)}
    linear = [name.split(".")[-2] for name, dims in weights.items() if dims == 2]
    # PEFT takes these names to mean the experts as well.
    apart = sorted(set(linear) - {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"})
    default = targets.ALL_LINEAR if len(linear) == len(weights) else apart
    lora = LoraConfig(
        task_type=_TASK,
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        target_modules=list(options.lora_targets or ()) or default,
        fan_in_fan_out=config.model_type == "gpt2",
    )
    return Adapter(lora, AutoModelForCausalLM)
