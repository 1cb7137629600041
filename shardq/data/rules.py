"""The choices that decide which files, and which of their records, become samples."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Rules:
    documents: bool = False  # Whether a .txt file is one text, rather than one on each line.
    prompts: bool = False  # Whether records are prompts for the model to answer.
    disliked: str = "refuse"  # Or "skip" or "learn": for answers whose label is false.
    held_out: Collection[str] = ()  # The `sources.content` of files that are not to be trained on.
    is_output: Callable[[Path], bool] = lambda _: False  # Of what a folder holds beside data.
    keeps_repeats: bool = False  # For stored runs that began with repeated or held-out files.
