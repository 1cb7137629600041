"""What a setting is, and the kinds of value that one takes from a flag or a config."""

from __future__ import annotations

import configparser
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardq.data.records.shapes import FIELDS
from shardq.data.records.values import field_name

SHIPPED_REWARD = "final_answer"


class Kind:
    metavar = "NAME"
    json_types: tuple[type, ...] = (str,)

    def convert(self, text: str) -> Any:
        """Raises ValueError."""
        return text

    def split(self, text: str) -> list[str]:
        """The values that a config gives on one line, with no list around them."""
        return text.replace(",", " ").split()

    def plain(self, value: Any) -> Any:
        """`value` for a config that is read from anywhere."""
        return value

    def public(self, value: Any) -> Any:
        """`value` for a config that may be published."""
        return self.plain(value)


class Switch(Kind):
    json_types = (bool,)

    def convert(self, text: str) -> bool:
        if (state := configparser.ConfigParser.BOOLEAN_STATES.get(text.lower())) is None:
            raise ValueError(f"{text!r} is not true or false")
        return state


class Choice(Kind):
    def __init__(self, *choices: str) -> None:
        self._choices, self.metavar = choices, f"{{{','.join(choices)}}}"

    def convert(self, text: str) -> str:
        if text.lower() not in self._choices:
            raise ValueError(f"{text!r} is not one of {', '.join(self._choices)}")
        return text.lower()


class Number(Kind):
    """By default, as large as still counts exactly in a float64, or is finite in a float32."""

    def __init__(
        self, type_: type, least: int = 0, below: float = 0, zero: bool = True, metavar: str = ""
    ) -> None:
        whole = type_ is int
        self._type, self._least, self._zero = type_, least, zero
        self._below = below or (2**53 if whole else 1e38)
        self._noun = "a whole number" if whole else "a number"
        self.metavar = metavar or ("N" if whole else "X")
        self.json_types = (int, type_)

    def convert(self, text: str) -> Any:
        try:
            value = self._type(text)
        except ValueError:
            value = math.nan
        if value >= self._below:
            raise ValueError(f"{text!r} is not {self._noun} below {self._below:.16g}")
        if not value >= self._least or not (value or self._zero):
            limit = f"of at least {self._least}" if self._zero else "above 0"
            raise ValueError(f"{text!r} is not {self._noun} {limit}")
        return value

    def split(self, text: str) -> list[str]:
        return re.split(r",?\s+", text)  # A bare comma may be a decimal one.


class Location(Kind):
    """A path. If it is held as `str`, it may be a hub id instead."""

    def __init__(self, metavar: str, type_: type = Path) -> None:
        self.metavar, self._type = metavar, type_

    def convert(self, text: str) -> Any:
        if not text.strip():
            raise ValueError("the path is empty; give one, or leave the setting out")
        return self._type(text if os.path.exists(text) else os.path.expanduser(text))

    def split(self, text: str) -> list[str]:
        pieces = re.split(r"[,\s]+", text)
        # A file's name may hold a space or a comma.
        apart = all(re.search(r"[./$]", piece) or os.path.exists(piece) for piece in pieces)
        return pieces if apart and not os.path.exists(os.path.expanduser(text)) else [text]

    def plain(self, value: Any) -> str:
        return os.path.abspath(value) if os.path.exists(value) else str(value)

    def public(self, value: Any) -> str:
        return without_folders(value)


class Function(Kind):
    """A Python function in a file or a module, or the reward that shardq ships."""

    metavar = "FILE.py:NAME"

    def convert(self, text: str) -> str:
        source, _, name = text.rpartition(":")
        if text != SHIPPED_REWARD and not (source and name.isidentifier()):
            raise ValueError(f"{text!r} is not FILE.py:NAME, MODULE:NAME or {SHIPPED_REWARD}")
        return os.path.expanduser(os.path.expandvars(text))

    def split(self, text: str) -> list[str]:
        pieces = re.split(rf"(:\w+|^{SHIPPED_REWARD}|(?<=[,\s]){SHIPPED_REWARD})[,\s]+", text)
        return [a + b for a, b in zip(pieces[::2], [*pieces[1::2], ""], strict=True)]

    def plain(self, value: str) -> str:
        source, _, name = value.rpartition(":")
        return f"{os.path.abspath(source)}:{name}" if source.endswith(".py") else value

    def public(self, value: str) -> str:
        return os.path.basename(value)


def without_folders(path: str | Path) -> str:
    """A path's last name, for what may be published. A hub id stays whole."""
    return Path(os.path.abspath(path)).name if os.path.exists(path) else str(path)


class Token(Kind):
    metavar = "TOKEN"

    def split(self, text: str) -> list[str]:
        if "," in text and len(text) > 1:
            raise ValueError(f"{text!r} may be one token or several; give a list, as [a, 'b,c']")
        return text.split() or [text]


class Column(Kind):
    metavar = "FIELD=NAME"

    def convert(self, text: str) -> tuple[str, str]:
        ours, _, theirs = map(field_name, text.partition("="))
        if ours not in FIELDS or not theirs:
            raise ValueError(f"{text!r} is not FIELD=NAME, with FIELD one of {', '.join(FIELDS)}")
        return ours, theirs

    def split(self, text: str) -> list[str]:
        return re.split(r"[,;\s]+(?=\w+\s*=)", text)  # A column's name may hold a space.


@dataclass(frozen=True)
class Setting:
    section: str
    help: str
    kind: Kind
    default: Any = None
    many: bool = False
    # The shipped sample is a demonstration that has to finish on a laptop.
    sample_default: Any = None
    # If it decides what is learned: the first version of `run.json` that holds it. Runs from
    # before that count as having the default.
    defines_run_since: int | None = None
    in_fingerprint: bool = False  # It defines the run too, by the data or adapter that it leads to.
    shapes_adapter: bool = False  # A stored adapter decides it.
    # In `repeat.yaml`. Not so what only says how to launch, or is fitted to the next machine.
    repeated: Literal["always", "if given", "never"] = "always"
    # It means nothing without one of these settings, and other runs do not store it.
    needs: tuple[str, ...] = ()

    def accepts(self, stored: Any) -> bool:
        """Whether JSON's value `stored` is one that this setting can have."""
        if stored is None or self.many != isinstance(stored, list):
            return stored is None and self.default is None
        try:
            for value in stored if self.many else [stored]:
                self.kind.convert(str(value))
                if type(value) not in self.kind.json_types:
                    return False
        except ValueError:
            return False
        return True


def section(title: str, **common: Any) -> Callable[..., Any]:
    """Gives a function that makes dataclass fields from the other arguments of `Setting`."""

    def declare(*arguments: Any, **keywords: Any) -> Any:
        setting = Setting(title, *arguments, **common | keywords)
        return field(default=setting.default, metadata={"setting": setting})

    return declare


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
