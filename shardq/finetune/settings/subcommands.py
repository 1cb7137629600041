"""The flags of `shardq export`, `shardq chat` and `shardq eval`."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardq.finetune.settings import flags, options
from shardq.finetune.settings.kinds import Choice, Kind, Location, Number, Setting, Switch, flag
from shardq.finetune.settings.options import EXPORTS, SETTINGS, Options


class _Text(Kind):
    metavar = "TEXT"


def _of_the_run(section: str, *names: str, **helps: str) -> dict[str, Setting]:
    """Settings of a run that a subcommand may override, some with a help of their own."""
    helps = {name: SETTINGS[name].help.partition(" (default:")[0] for name in names} | helps
    return {
        name: replace(SETTINGS[name], section=section, help=text, default=None)
        for name, text in helps.items()
    }


_BASE_TITLE = "the base (default: as it was in training)"
_BASE = {
    **_of_the_run(
        _BASE_TITLE, "table", "quantize_embeddings", "dtype", model="a folder or a hub id"
    ),
    "uncalibrated": Setting(
        _BASE_TITLE, "do without the run's calibrated-base/, if that is lost", Switch(), False
    ),
}
_READING = ("columns", "txt", "disliked", "seq_len", "cache_dir")
_MEMORY = _of_the_run("memory", "cpu_offload", "expert_parallel")


@dataclass(frozen=True)
class Subcommand:
    description: str
    settings: dict[str, Setting]
    required: tuple[str, ...] = ()


SUBCOMMANDS = {
    "export": Subcommand(
        "Write an adapter and its base for tools that do not have shardq.",
        {
            "format": Setting("output", "what to write", Choice(*EXPORTS[1:])),
            "out": Setting("output", "the folder to write it to", Location("DIR")),
            **_of_the_run(
                "calibration, for a merge into 4 bits (default: the run's)",
                *_READING,
                data="samples like those that the adapter was trained on",
            ),
            **_BASE,
            **_MEMORY,
        },
        required=("format", "out"),
    ),
    "chat": Subcommand(
        "Talk to an adapter on its base. Each line of the input is a message; /new starts afresh.",
        {
            "prompt": Setting("the chat", "reply to this one message, and exit", _Text()),
            "system": Setting("the chat", "a system message", _Text()),
            "max_new_tokens": Setting("the chat", "the longest reply", Number(int, 1), 512),
            "temperature": Setting(
                "the chat", "0 for the likeliest tokens (default: the model's own)", Number(float)
            ),
            "seed": Setting("the chat", "fixes what is sampled", SETTINGS["seed"].kind, 0),
            **_BASE,
            **_MEMORY,
        },
    ),
    "eval": Subcommand(
        "Print the held-out loss or reward with the adapter and without it.",
        {
            **_of_the_run(
                "data (default: the run's)",
                *_READING,
                "dpo_beta",
                "max_new_tokens",
                reward="score the likeliest reply to each prompt with these functions",
                teacher="measure the divergence from this model",
                data="held-out files, of which every sample counts; each gets a loss",
            ),
            **_BASE,
            **_MEMORY,
            **_of_the_run("memory", "micro_batch_size", "context_parallel"),
        },
    ),
}


@dataclass(frozen=True)
class Request:
    """A subcommand as it was typed."""

    name: str
    source: str  # An adapter or a run's folder.
    given: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, SUBCOMMANDS[self.name].settings[name].default)


def parse(arguments: Sequence[str] | None = None) -> Options | Request:
    """The subcommand that the first word names, or else the options of a run."""
    words = list(sys.argv[1:] if arguments is None else map(os.fspath, arguments))
    first = words[0] if words and not words[0].startswith("-") else ""
    if not (near := difflib.get_close_matches(first, SUBCOMMANDS, n=1)):
        return options.parse(words)
    name, subcommand = near[0], SUBCOMMANDS[near[0]]
    required = [f"{flag(each)} {each.upper()}" for each in subcommand.required]
    usage = " ".join(["shardq", name, "ADAPTER", *required, "[options]"])
    parser = flags.parser_for(subcommand.settings, usage, subcommand.description)
    parser.add_argument(
        "source", metavar="ADAPTER", help="an adapter's folder or hub id, or a run's folder"
    )
    try:
        if first != name:
            raise ValueError(f"{first}: no such subcommand; the nearest is {name}")
        given = flags.read(parser, words[1:], flags.spellings(subcommand.settings))
        if missing := [flag(each) for each in subcommand.required if each not in given]:
            raise ValueError(f"shardq {name} needs {' and '.join(missing)}")
        return Request(name, SETTINGS["adapter"].kind.convert(given.pop("source")), given)
    except ValueError as error:
        parser.error(str(error))
