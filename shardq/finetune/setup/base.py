"""Which model a run starts from, and whether the paths that it was given lead anywhere."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME

from shardq.data.read import sources
from shardq.finetune.console import say
from shardq.finetune.run.base_record import BaseRecord
from shardq.finetune.settings import repeat
from shardq.finetune.settings.kinds import Location, flag
from shardq.finetune.settings.options import SETTINGS, Options
from shardq.finetune.settings.record import Record
from shardq.finetune.setup.adapter import stored_folder
from shardq.hf.adapters.stored_adapter import StoredAdapter


def choose(options: Options, check_data: bool = True) -> Options:
    """`options` with the base and the table that --adapter records, unless flags name others."""
    _check_paths(options, check_data and (not options.plan or options.dry_run))
    if not options.adapter:
        return options
    with blaming_path(options, "adapter"):
        folder = Path(stored_folder(options.adapter))
    StoredAdapter(str(folder))  # Refuses one that is damaged.
    if "table" not in options.given and (record := BaseRecord.read(options.adapter)):
        options = replace(options, table=record.settings["table"])
    recorded = _recorded_base(folder)
    if "model" in options.given or options.first_version < 3:
        if recorded and os.path.realpath(recorded) != os.path.realpath(options.model):
            say(
                "warning",
                f"--adapter {options.adapter} was trained on {recorded}, not on {options.model}; "
                "it is of use only if those have the same weights",
            )
        return options
    if not recorded:
        raise ValueError(f"--adapter {options.adapter} records no base model; name it with --model")
    place = f"the base that --adapter {options.adapter} records, for which --model can name another"
    return replace(options, model=recorded, places={**options.places, "model": place})


def _recorded_base(adapter: Path) -> str | None:
    name = json.loads((adapter / ADAPTER_CONFIG_NAME).read_bytes()).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        return None
    # A relative path is from where the adapter's run was started. That run has it in full.
    run = adapter.resolve().parent
    with suppress(ValueError):
        stored = record.settings["model"] if (record := Record.read(run)) else ""
        in_full = repeat.read(run).values.get("model", stored)
        tail = tuple(part for part in Path(name).parts if part != "..")
        if os.path.isdir(in_full) and Path(in_full).parts[-len(tail) :] == tail:
            return in_full
    return name


def _check_paths(options: Options, with_data: bool) -> None:
    """Those that cannot be hub ids. The others are looked up when they are read."""
    for name, setting in SETTINGS.items():
        read_now = name in ("model", "adapter", "teacher") or with_data
        if isinstance(setting.kind, Location) and name not in ("out", "cache_dir") and read_now:
            value = getattr(options, name)
            for path in filter(None, value or () if setting.many else [value]):
                if not os.path.exists(path) and not may_be_on_hub(path, setting.many):
                    raise FileNotFoundError(_not_found(options, name, path))


def may_be_on_hub(path: str | Path, is_data: bool) -> bool:
    if not isinstance(path, str):
        return False
    if is_data:
        return sources.is_hub_name(path)
    return not path.startswith((".", os.sep)) and path.count("/") <= 1


@contextmanager
def blaming_path(options: Options, name: str) -> Iterator[None]:
    """The hub's errors do not say that the name was first looked for as a folder."""
    try:
        yield
    except OSError as error:
        if os.path.exists(path := getattr(options, name)):
            raise
        raise OSError(f"{_not_found(options, name, path)}. As a hub id: {error}") from error


def _not_found(options: Options, name: str, path: str | Path) -> str:
    text = (
        f"{options.places.get(name, flag(name))}: no such file or folder: {os.path.abspath(path)}"
    )
    if name in options.places and not os.path.isabs(path):
        text += " (a relative path starts from the current folder)"
    return text
