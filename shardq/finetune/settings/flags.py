"""Settings on the command line."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from shardq.finetune.settings.kinds import Kind, Setting, Switch, flag

# Spelling alone would not lead from these to the right setting.
_OTHER_TOOLS_NAMES = {
    "base_model": "model",
    "model_name_or_path": "model",
    "dataset": "data",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "output_dir": "out",
    "max_length": "seq_len",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "patience": "early_stopping",
    "target_modules": "lora_targets",
}


def parser_for(
    settings: Mapping[str, Setting], usage: str, description: str
) -> argparse.ArgumentParser:
    """It yields only the flags that were given, so that they can override a config."""
    parser = argparse.ArgumentParser(
        prog="shardq",
        usage=usage,
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    titles = dict.fromkeys(setting.section for setting in settings.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in settings.items():
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if not isinstance(setting.kind, Switch):
            how = {"type": partial(_convert, setting.kind), "metavar": setting.kind.metavar}
            how["nargs"] = "+" if setting.many else None
        groups[setting.section].add_argument(flag(name), help=_help(setting), **how)
    return parser


def _convert(kind: Kind, text: str) -> Any:
    try:
        return kind.convert(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None  # argparse shows only this class.


def _help(setting: Setting) -> str:
    text, default = setting.help.replace("%", "%%"), setting.default
    if "(default:" in text or default in (None, ()) or isinstance(default, bool):
        return text
    sample = f"; {setting.sample_default} for the sample" if setting.sample_default else ""
    return f"{text} (default: {default}{sample})"


def read(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None, names: Iterable[str]
) -> dict[str, Any]:
    given, unknown = parser.parse_known_args(arguments)
    for word in unknown:
        if word.startswith("-"):
            typed = word.partition("=")[0]
            raise ValueError(f"{typed}: no such flag; the nearest is --{nearest(typed, names)}")
    if unknown:
        raise ValueError(f"{unknown[0]!r} belongs to no flag; --help lists them all")
    return vars(given)


def as_name(typed: str) -> str:
    return typed.lower().lstrip("-").replace("-", "_").replace(" ", "_")


def nearest(typed: str, names: Iterable[str]) -> str:
    """The setting that was most likely meant, as its flag spells it."""
    meanings = {name: name for name in names}
    meanings |= {theirs: ours for theirs, ours in _OTHER_TOOLS_NAMES.items() if ours in meanings}
    closest = difflib.get_close_matches(as_name(typed), meanings, n=1, cutoff=0)[0]
    return meanings[closest].replace("_", "-")


def spellings(settings: Mapping[str, Setting]) -> dict[str, str]:
    """The setting behind each name that a flag has, those with `no_` included."""
    switches = (name for name, setting in settings.items() if isinstance(setting.kind, Switch))
    return {name: name for name in settings} | {f"no_{name}": name for name in switches}
