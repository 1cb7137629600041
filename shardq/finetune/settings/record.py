"""`run.json`: what makes a run this run, so that it is resumed only as itself."""

from __future__ import annotations

import json
import math
import os
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardq.finetune.settings.options import RUN_VERSION, SETTINGS, Options

RECORD = "run.json"
# The settings that decide what is learned. The others may change from one launch to the next.
DEFINING = {name: s.defines_run_since for name, s in SETTINGS.items() if s.defines_run_since}
# Those that every run has.
_ALWAYS = {name: since for name, since in DEFINING.items() if not SETTINGS[name].needs}
# Fingerprints stand for the files that these name.
_INPUTS = ("data", "eval_data", "adapter")
# What a config holds that changes no result.
_IDLE_CONFIG_KEYS = {"transformers_version", "use_cache", "dtype", "torch_dtype"}


def held_out_score(entry: Mapping[str, Any]) -> float | None:
    """Of an evaluation's metrics; None for others. The lowest is the best."""
    return -entry["eval_reward"] if "eval_reward" in entry else entry.get("eval_loss")


class NewerRun(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Record:
    version: int = RUN_VERSION
    first_version: int = RUN_VERSION  # A run keeps the behaviour of the version that began it.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    settings: dict[str, Any]
    model_config: dict[str, Any] | None = None
    best: dict[str, float] | None = None  # Its `step`, and its `eval_loss` or `eval_reward`.

    @classmethod
    def of(cls, options: Options, config: Any, **inputs: Any) -> Record:
        """`inputs` are the number of steps, and fingerprints in place of the files' names."""
        settings = {name: getattr(options, name) for name in DEFINING if options.uses(name)}
        settings["model"] = SETTINGS["model"].kind.plain(options.model)
        return cls(
            first_version=options.first_version,
            settings=_as_json(settings | inputs),
            model_config=json.loads(config.to_json_string()),
        )

    @classmethod
    def parse(cls, text: str | bytes) -> Record:
        """Raises ValueError, KeyError or TypeError unless `text` is a whole record."""
        fields = json.loads(text)
        if (version := fields["version"]) > RUN_VERSION:
            raise NewerRun
        required = (*(n for n, since in _ALWAYS.items() if since <= version), "data", "steps")
        settings = {name: fields["settings"][name] for name in required}
        if version == 1:
            record = cls.of_version_1(settings)
        else:
            record = cls(**fields | {"settings": _added_after(version) | fields["settings"]})
        if not record._is_sound():
            raise ValueError("a field has the wrong type")
        return record

    @classmethod
    def read(cls, folder: Path) -> Record | None:
        """The folder's record, if it has one that this version can read."""
        with suppress(OSError, ValueError, KeyError, TypeError, NewerRun):
            return cls.parse((folder / RECORD).read_bytes())
        return None

    @classmethod
    def of_version_1(cls, settings: dict[str, Any]) -> Record:
        return cls(version=1, first_version=1, settings=_added_after(1) | settings)

    def _is_sound(self) -> bool:
        settings, best = self.settings, self.best
        flags = {*_ALWAYS, "steps"} | DEFINING.keys() & settings.keys()
        score: Any = best and held_out_score(best)
        return (
            type(self.version) is type(self.first_version) is int
            and 1 <= self.first_version <= self.version
            and isinstance(self.id, str)
            and isinstance(self.model_config, dict | None)
            and all(SETTINGS[name].accepts(settings[name]) for name in flags)
            and all(isinstance(settings.get(name), str | None) for name in _INPUTS)
            and (best is None or (type(best["step"]) is int and math.isfinite(score)))
        )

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


def _as_json(values: Any) -> Any:
    """With lists for tuples, to compare with what was stored."""
    return json.loads(json.dumps(values))


def _added_after(version: int) -> dict[str, Any]:
    later = {name: SETTINGS[name].default for name, since in _ALWAYS.items() if since > version}
    return _as_json(later | {"adapter": None})


def _meaning(stored: Any, config: Any) -> dict[str, Any]:
    """`stored` as the installed transformers reads it: its releases rename keys and add others."""
    if stored.get("model_type") != config.model_type:
        return {"model_type": stored.get("model_type")}
    try:
        return _flat(type(config).from_dict(_as_json(stored)).to_dict())
    except Exception as error:  # Its validators' errors share no base class.
        raise ValueError(
            f"the model_config in the run's {RECORD} cannot be read ({error}); move that file "
            "away, and it is written again from a checkpoint"
        ) from error


def _flat(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key not in _IDLE_CONFIG_KEYS and not str(key).startswith("_"):
            name = f"{prefix}{key}"
            flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
