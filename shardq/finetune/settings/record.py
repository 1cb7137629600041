"""`run.json`: what makes a run this run, so that it is resumed only as itself."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from shardq.finetune.settings.options import Options

RUN_VERSION = 2
# The flags that decide what is learned. The others may change from one launch to the next.
_VERSION_1_SETTINGS = (
    *("model", "seq_len", "pack", "batch_size", "lr", "warmup", "weight_decay", "max_grad_norm"),
    *("lora_rank", "lora_alpha", "lora_targets", "seed", "dtype"),
)
# With the values that runs of version 1 had.
_LATER_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["adapter", "dpo_beta", "expert_rank"]),
    **dict.fromkeys(["dora", "rslora", "quantize_embeddings"], False),
    "add_tokens": [],
    "train_modules": [],
    "calibrate": 0,
    "lora_dropout": 0.0,
    "optimizer": "adamw",
}
# What a config holds that changes no result.
_IDLE_CONFIG_KEYS = {"transformers_version", "use_cache", "dtype", "torch_dtype"}


class NewerRun(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Record:
    version: int = RUN_VERSION
    first_version: int = RUN_VERSION  # A run keeps the ways of the version that began it.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    settings: dict[str, Any]
    model_config: dict[str, Any] | None = None
    best: dict[str, float] | None = None  # The `step` and `eval_loss` of the best adapter.

    @classmethod
    def of(cls, options: Options, config: Any, **inputs: Any) -> Record:
        """`inputs` are the number of steps, and fingerprints in place of the files' names."""
        names = (*_VERSION_1_SETTINGS, *_LATER_SETTINGS)
        settings = {name: getattr(options, name) for name in names}
        return cls(
            first_version=options.first_version,
            settings=json.loads(json.dumps(settings | inputs)),  # To compare with stored ones.
            model_config=json.loads(config.to_json_string()),
        )

    @classmethod
    def parse(cls, text: str | bytes) -> Record:
        """Raises ValueError, KeyError or TypeError unless `text` is a whole record."""
        fields = json.loads(text)
        if fields["version"] > RUN_VERSION:
            raise NewerRun
        names = (*_VERSION_1_SETTINGS, "data", "steps")
        settings = {name: fields["settings"][name] for name in names}
        return cls.of_version_1(settings) if fields["version"] == 1 else cls(**fields)

    @classmethod
    def of_version_1(cls, settings: dict[str, Any]) -> Record:
        return cls(version=1, first_version=1, settings=_LATER_SETTINGS | settings)

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def changes(self, new: Record, config: Any, free: Collection[str]) -> list[str]:
        """How `new`, whose model has `config`, differs. What was never recorded cannot."""
        old = self.settings
        if os.path.abspath(old.get("model", "")) == os.path.abspath(new.settings["model"]):
            free = {*free, "model"}
        changes = [
            f"{name.replace('_', '-')} was {old[name]}, not {value}"
            for name, value in new.settings.items()
            if name not in free and old.get(name, value) != value
        ]
        if self.model_config and new.model_config and self.model_config != new.model_config:
            before, now = (_meaning(r.model_config, config) for r in (self, new))
            changes += [
                f"the model's {key} was {before.get(key)}, not {now.get(key)}"
                for key in sorted(before.keys() | now.keys())
                if before.get(key) != now.get(key)
            ]
        return changes


def _meaning(stored: Any, config: Any) -> dict[str, Any]:
    """`stored` as the installed transformers reads it: its releases rename keys and add others."""
    if stored.get("model_type") != config.model_type:
        return {"model_type": stored.get("model_type")}
    return _flat(type(config).from_dict(json.loads(json.dumps(stored))).to_dict())


def _flat(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key not in _IDLE_CONFIG_KEYS and not str(key).startswith("_"):
            name = f"{prefix}{key}"
            flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
