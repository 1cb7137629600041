"""Settings in a YAML file.

Values are read as text and converted as the flag's own would be. YAML's guesses would turn the
token `no` into false and the folder `007` into 7, and leave `2e-4` a string.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardq.finetune.settings import flags
from shardq.finetune.settings.kinds import Column, Location, Setting, Token

_NULL = "tag:yaml.org,2002:null"
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


class Config(NamedTuple):
    values: dict[str, Any]
    places: dict[str, str]  # The file, line and key of each value.


def read(path: Path, settings: Mapping[str, Setting], overridden: Collection[str] = ()) -> Config:
    """What `path` sets. The `overridden` keys may be blank, as they are in a template."""
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read --config {path.absolute()}: {error}") from None
    found = Config({}, {})
    if root is None:
        return found
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"--config {path} must hold lines such as 'lr: 2e-4'")
    known, seen = flags.spellings(settings), set()
    del known["config"]
    for key, node in root.value:
        label = f", {key.value}" if isinstance(key, yaml.ScalarNode) else ""
        place, spelled = f"{path}, line {key.start_mark.line + 1}{label}", flags.as_name(label[2:])
        try:
            if (name := known.get(spelled)) is None:
                nearest = flags.nearest(spelled, known)
                raise ValueError(f"no such key; the nearest is {nearest}, and --help lists all")
            if name in seen:
                raise ValueError("it is set twice; keep one")
            seen.add(name)
            if name not in overridden and (value := _value(node, settings[name])) is not None:
                found.values[name] = value if spelled == name else not value
                found.places[name] = place
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return found


def _value(node: yaml.Node, setting: Setting) -> Any:
    """None for no value, which may stand only for a default of nothing."""
    texts = [] if node.tag == _NULL or node.value == [] else _texts(node, setting)
    if not texts:
        if setting.default:
            raise ValueError("it has no value; give one, or remove the line")
        return None
    if isinstance(setting.kind, Location):
        texts = [path for text in texts for path in _as_a_shell_would(text, setting.many)]
    values = [*map(setting.kind.convert, texts)]
    return values if setting.many else values[0]


def _texts(node: yaml.Node, setting: Setting) -> list[str]:
    """The words that would follow the flag."""
    kind = setting.kind
    if not setting.many:
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError("give one value, in quotes if it has brackets")
        return [node.value]
    if isinstance(node, yaml.ScalarNode):
        texts = kind.split(node.value.strip() if node.style in ("|", ">") else node.value)
        if isinstance(kind, Token) and node.style in ("'", '"'):
            if len(texts) > 1:
                raise ValueError(f"{node.value!r} may be one token or several; give a list")
            return [node.value]
        return texts
    names_columns = isinstance(node, yaml.MappingNode) and isinstance(kind, Column)
    if names_columns and all(isinstance(name, yaml.ScalarNode) for _, name in node.value):
        return [f"{field.value}={name.value}" for field, name in node.value]
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise ValueError("give a plain list, such as [a, b], with quotes around brackets")
    texts = [item.value for item in node.value]
    return [part for t in texts for part in kind.split(t)] if isinstance(kind, Column) else texts


def _as_a_shell_would(text: str, many: bool) -> list[str]:
    """With variables and wildcards expanded, unless a file has this very name."""
    if os.path.exists(text):
        return [text]
    for name in _VARIABLE.findall(text):
        if not os.environ.get(name):
            raise ValueError(f"${name} is not set; set it, or write the path out")
    text = os.path.expanduser(os.path.expandvars(text))
    return (sorted(glob.glob(text)) if many else []) or [text]


def dump(values: Mapping[str, Any], settings: Mapping[str, Setting], to_publish: bool) -> str:
    plain = {n.replace("_", "-"): _plain(v, settings[n], to_publish) for n, v in values.items()}
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def _plain(value: Any, setting: Setting, to_publish: bool) -> Any:
    if isinstance(setting.kind, Column):
        return dict(value)
    plain = setting.kind.public if to_publish else setting.kind.plain
    return [*map(plain, value)] if setting.many else plain(value)
