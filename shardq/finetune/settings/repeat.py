"""`repeat.yaml`: all of a run's settings, to repeat it or to resume it without them."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardq.finetune.settings import config
from shardq.finetune.settings.options import (
    ADAPTER_SHAPE,
    SETTINGS,
    Options,
    build,
    overridden_by,
)
from shardq.finetune.settings.record import DEFINING, Record

REPEAT = "repeat.yaml"
_HEADER = f"# To repeat this run: shardq --config {REPEAT} --out ANOTHER_FOLDER\n"


def config_text(options: Options, to_publish: bool = False) -> str:
    """Every setting, defaults too since those may change.

    Paths work from anywhere, unless it is `to_publish`: then they are only the files' names.
    """
    left_out = {"epochs"} if options.steps else set()
    left_out |= {"data"} if options.data == Options.data else set()
    left_out |= set(ADAPTER_SHAPE) - options.given if options.adapter else set()
    left_out |= {name for name in SETTINGS if not options.uses(name)}
    values = {
        name: getattr(options, name)
        for name, setting in SETTINGS.items()
        if setting.repeated == "always"
        or (setting.repeated == "if given" and name in options.given)
    }
    kept = {n: v for n, v in values.items() if n not in left_out and v not in (None, (), "")}
    return config.dump(kept, SETTINGS, to_publish)


def file_text(options: Options, revision: str | None) -> str:
    return (
        _HEADER
        + f"# The model was at revision {revision}.\n" * bool(revision)
        + config_text(options)
    )


def read(folder: Path, overridden: Collection[str] = ()) -> config.Config:
    """The settings that the run in `folder` wrote down, if it did."""
    with suppress(OSError):
        if (folder / REPEAT).read_bytes().startswith(_HEADER.strip().encode()):
            return config.read(folder / REPEAT, SETTINGS, overridden)
    return config.Config({}, {})


def completed(options: Options, ranks: int) -> Options:
    """`options` for --resume, with the run's own settings in place of those that were left out.

    A command that describes the run in full stands as it is, so that dropping a flag such as
    --cpu-offload turns that off.
    """
    if not options.resume:
        return options
    defining = _defining(options.out)
    # A command with only the run's place, model and length is no description of it.
    restates = options.given & (DEFINING.keys() - {"model"} | {"data"})
    saved = any(options.out.glob("checkpoints/step-*"))  # Until then, it may be another run's.
    if restates and (not saved or _describes(options, defining)):
        return options
    overridden = overridden_by(options.given) | {"out"}
    values, places = read(options.out, overridden)
    if not values and not defining:
        return options
    # The user may have edited the config since, but it has the paths that work from anywhere.
    settled = {"model"} & values.keys() | ({"steps"} if "epochs" in values else set())
    values |= {name: value for name, value in defining.items() if name not in overridden | settled}
    for name in ("shard_size", "expert_parallel", "context_parallel"):
        if ranks % values.get(name, 1):
            del values[name]
    values = {name: value for name, value in values.items() if value not in (None, [])}
    given = {name: getattr(options, name) for name in options.given}
    return build(values | given, {**places, **options.places})


def _defining(folder: Path) -> dict[str, Any]:
    """Those settings of the folder's record that are flags. `RunFolder` deals with its faults."""
    if (record := Record.read(folder)) is None:
        return {}
    settings = record.settings
    unused = set(ADAPTER_SHAPE if settings["adapter"] else ())
    return {
        name: settings[name] for name in (*DEFINING, "steps") if name in settings.keys() - unused
    }


def _describes(options: Options, defining: dict[str, Any]) -> bool:
    """Whether the run had the default for each defining setting or input that was left out."""
    left_out = defining.keys() - options.given - {"steps", "dtype"}
    left_out -= {"generations"} if options.generations is None and options.teacher else set()
    with suppress(ValueError):  # A command in full does not need that file.
        stored = read(options.out, overridden_by(options.given)).values
        if any(SETTINGS[n].in_fingerprint and v != getattr(options, n) for n, v in stored.items()):
            return False
    return all(json.loads(json.dumps(getattr(options, n))) == defining[n] for n in left_out)
