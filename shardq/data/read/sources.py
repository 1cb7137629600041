"""What a name after --data stands for: a file, the files of a folder, or a hub data set."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardq.data.read.files import KINDS, File, digest, kind_of
from shardq.data.remarks import Remarks
from shardq.data.rules import Rules

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:]+){0,3}")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval(uation)?)(?![a-z])")
# A data set's card can say how to read its files, which only `datasets` follows.
_READING_OPTIONS = ("field", "names", "column_names", "skiprows", "quoting", "escapechar")


@dataclass(frozen=True)
class DataSet:
    """One that the `datasets` package has loaded."""

    name: str
    records: Any


Part = File | DataSet
_USUAL = Rules()


def select(names: Sequence[str], remarks: Remarks, rules: Rules) -> list[list[tuple[Part, str]]]:
    """Each name's parts with their `content`, less those that are held out or repeat another."""
    found = [[(part, content(part)) for part in resolve(name, remarks, rules)] for name in names]
    trains_on_others = any(key not in rules.held_out for parts in found for _, key in parts)
    held_out = rules.held_out if trains_on_others and not rules.keeps_repeats else ()
    kept: list[list[tuple[Part, str]]] = [[] for _ in names]
    seen: set[str] = set()
    # A file that is named by itself belongs to that name, and its weight, rather than to a folder.
    for index in sorted(range(len(names)), key=lambda index: os.path.isdir(names[index])):
        for part, key in found[index]:
            if key in held_out:
                remarks.add("file", "not trained on: given as --eval-data or --prompts", part.name)
            elif key in seen and not rules.keeps_repeats:
                remarks.add("file", "skipped: the same as another, which counts once", part.name)
            else:
                if key in seen:
                    remarks.add("file", "read again, as when this run began", part.name)
                kept[index].append((part, key))
                seen.add(key)
    return kept


def resolve(source: str, remarks: Remarks, rules: Rules = _USUAL) -> list[Part]:
    path = Path(source)
    if path.is_dir():
        return _folder(path, remarks, rules)
    if not path.exists():
        if is_hub_name(source):
            return _hub(source)
        raise FileNotFoundError(
            f"{path.absolute()}: no such file (a hub data set is named OWNER/NAME)"
        )
    if kind_of(source) not in KINDS:
        raise ValueError(f"{source}: unknown file type; save it as one of {', '.join(KINDS)}")
    return [File(source, path)]


def is_hub_name(source: str) -> bool:
    return kind_of(source) not in KINDS and bool(_HUB_NAME.fullmatch(source))


def content(part: Part) -> str:
    """Changes whenever the records of `part` do, and is the same for a copy or a link."""
    if isinstance(part, File):
        return f"{part.kind} {digest(part.path)}"
    # A slice of a split shares the split's files, and differs in its name.
    files = [digest(Path(file["filename"])) for file in part.records.cache_files]
    return " ".join(["".join(re.findall(r"\[.*\]", part.name)), str(len(part.records)), *files])


def _folder(root: Path, remarks: Remarks, rules: Rules) -> list[Part]:
    parts: list[Part] = []
    for where, folders, names in os.walk(root, followlinks=True):
        for listed in (folders, names):
            listed[:] = [name for name in listed if not rules.is_output(Path(where, name))]
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        above = {folder.resolve() for folder in (Path(where), *Path(where).parents)}
        for name in [name for name in folders if Path(where, name).resolve() in above]:
            remarks.add("link", "skipped: it leads to a folder above it", str(Path(where, name)))
            folders.remove(name)
        if "state.json" in names and "dataset_info.json" in names:  # Written by save_to_disk.
            parts.append(_saved(where))
            folders.clear()
            continue
        for name in sorted(names):
            path = Path(where, name)
            if kind_of(name) in KINDS and not _ABOUT_THE_DATA.match(name) and name[0] != ".":
                if name != "dataset_dict.json":
                    parts.append(File(str(path), path))
            elif name[0] != ".":
                remarks.add("file", "skipped: not data, or of an unknown type", str(path))

    def is_named(split: re.Pattern[str], part: Part) -> bool:
        return bool(split.search(str(Path(part.name).relative_to(root)).lower()))

    if any(is_named(_TRAIN, part) for part in parts):
        splits = [p for p in parts if is_named(_HELD_OUT, p) and not is_named(_TRAIN, p)]
        if not rules.keeps_repeats:  # A link may lead to one under another name.
            targets = {os.path.realpath(part.name) for part in splits}
            links = (p for p in parts if os.path.realpath(p.name) in targets)
            splits = [part for part in links if not is_named(_TRAIN, part)]
        for part in splits:
            remarks.add("file", "skipped: named as a split for testing", part.name)
            parts.remove(part)
    if not parts:
        raise ValueError(f"{root}: the folder holds no file of the types {', '.join(KINDS)}")
    return parts


def _datasets(source: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError(
            f"{source} is not a file; to read it as a data set, run `pip install datasets`"
        ) from error
    return datasets


def _saved(folder: str) -> DataSet:
    datasets = _datasets(folder)
    try:
        return DataSet(folder, datasets.load_from_disk(folder))
    except (ValueError, KeyError, OSError) as error:
        raise ValueError(
            f"{folder}: the saved data set is damaged ({error}); save it again"
        ) from error


def _hub(source: str) -> list[Part]:
    datasets = _datasets(source)
    name, *rest = re.split(r":(?![^\[]*\])", source)  # A split may end in a slice, as [:100].
    split = rest.pop() if rest else "train"
    try:
        builder = datasets.load_dataset_builder(name, *rest)
        urls = [str(url) for url in (builder.config.data_files or {}).get(split, ())]
        # `datasets` guesses the types in text files, and would turn the answer 007 into 7.
        plain = builder.name in ("csv", "json") and all(kind_of(url) in KINDS for url in urls)
        if urls and plain and not any(getattr(builder.config, o, None) for o in _READING_OPTIONS):
            paths = datasets.DownloadManager().download(urls)
            names = [f"{source}/{url.rpartition('/')[2]}" for url in urls]
            return [File(name, Path(path)) for name, path in zip(names, paths, strict=True)]
        return [DataSet(source, datasets.load_dataset(name, *rest, split=split))]
    except Exception as error:  # Its errors share no base class with those of its HTTP client.
        reason = f"{error}: {error.__cause__}" if error.__cause__ else error
        raise ValueError(
            f"seen from {os.getcwd()}, {source} is not a file, and cannot be loaded as a hub data "
            f"set: {reason}"
        ) from error
