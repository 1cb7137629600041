"""Flags in a YAML file.

Values are read as text and converted as the flag's own would be. YAML's guesses would turn the
token `no` into false and the folder `007` into 7, and leave `2e-4` a string.
"""

from __future__ import annotations

import argparse
import configparser
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

_NULL = "tag:yaml.org,2002:null"


def read(path: Path, actions: Mapping[str, argparse.Action]) -> dict[str, Any]:
    """The values that `path` sets, by the names in `actions`."""
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read --config {path}: {error}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"--config {path} must hold lines such as 'lr: 2e-4'")
    values: dict[str, Any] = {}
    for key, node in root.value:
        try:
            name, negated = _name(str(key.value), actions)
            if name in values:
                raise ValueError("it is set twice; keep one")
            value = None if node.tag == _NULL else _value(node, actions[name])
            values[name] = not value if negated and value is not None else value
        except (ValueError, argparse.ArgumentTypeError) as error:
            label = f", {key.value}" if isinstance(key, yaml.ScalarNode) else ""
            raise ValueError(f"{path}, line {key.start_mark.line + 1}{label}: {error}") from None
    return {name: value for name, value in values.items() if value not in (None, [])}


def _name(key: str, actions: Mapping[str, argparse.Action]) -> tuple[str, bool]:
    """The flag that `key` names, and whether by its `no-` form."""
    name = key.lower().lstrip("-").replace("-", "_").replace(" ", "_")
    known = {
        flag[2:].replace("-", "_"): (target, flag.startswith("--no-"))
        for target, action in actions.items()
        for flag in action.option_strings
        if target != "config"
    }
    if name in known:
        return known[name]
    name = _OTHER_TOOLS_NAMES.get(name, name)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0].replace("_", "-")
    raise ValueError(f"no such key; the nearest is {nearest}, and --help lists them all")


# Spelling alone would not lead from these to the right key.
_OTHER_TOOLS_NAMES = {
    "base_model": "model",
    "model_name_or_path": "model",
    "learning_rate": "lr",
    "output_dir": "out",
    "max_length": "seq_len",
    "num_train_epochs": "epochs",
    "target_modules": "lora_targets",
}


def _value(node: yaml.Node, action: argparse.Action) -> Any:
    if action.nargs != "+":
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError("give one value, in quotes if it has brackets")
        return _convert(node.value, action)
    if isinstance(node, yaml.MappingNode) and action.dest == "columns":
        texts = [f"{field.value}={name.value}" for field, name in node.value]
    elif isinstance(node, yaml.ScalarNode):
        # Names come as they would after the flag. A path or a token may hold a space or a comma.
        is_names = action.choices or action.metavar == "NAME"
        texts = node.value.replace(",", " ").split() if is_names else [node.value]
    elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
        texts = [item.value for item in node.value]
    else:
        raise ValueError("give a plain list, such as [a, b], with quotes around brackets")
    return [_convert(text, action) for text in texts]


def _convert(text: str, action: argparse.Action) -> Any:
    if action.nargs == 0:
        if (state := configparser.ConfigParser.BOOLEAN_STATES.get(text.lower())) is None:
            raise ValueError(f"{text!r} is not true or false")
        return state
    if action.choices:
        if text.lower() not in action.choices:
            raise ValueError(f"{text!r} is not one of {', '.join(action.choices)}")
        return text.lower()
    if action.metavar in ("FILE", "DIR") or action.dest == "model":
        text = str(Path(text).expanduser()) if text.startswith("~") else text  # As a shell would.
    return action.type(text) if callable(action.type) else text


def dump(values: Mapping[str, Any]) -> str:
    plain = {name.replace("_", "-"): _plain(name, value) for name, value in values.items()}
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def _plain(name: str, value: Any) -> Any:
    if name == "columns":
        return dict(value)
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value
