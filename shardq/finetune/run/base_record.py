"""`shardq-base.json`: how to make again the base that the adapter beside it was trained on."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from shardq.checkpoint import fingerprint
from shardq.finetune.run.contents import BASE
from shardq.finetune.settings.options import SETTINGS, Options
from shardq.finetune.settings.record import Record
from shardq.hf import tree
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

NAME = "shardq-base.json"
_VERSION = 1
_SETTINGS = ("table", "quantize_embeddings", "dtype", "calibrate")


@dataclass(frozen=True, kw_only=True)
class BaseRecord:
    version: int = _VERSION
    settings: dict[str, Any]  # Those of the run that decide the base's bytes.
    first_version: int  # The run's.
    revision: str | None = None
    calibrated_base: str | None = None  # Where the run kept it.
    fingerprint: str | None = None

    @classmethod
    def of(cls, options: Options, module: Any, revision: str | None) -> BaseRecord:
        """A collective."""
        return cls(
            settings={name: getattr(options, name) for name in _SETTINGS},
            first_version=options.first_version,
            revision=revision,
            calibrated_base=os.path.abspath(options.out / BASE) if options.calibrate else None,
            fingerprint=take_fingerprint(module),
        )

    @classmethod
    def of_run(cls, run: Record) -> BaseRecord:
        """For the adapters of runs before version 4, which have no such file."""
        settings = {name: run.settings[name] for name in _SETTINGS}
        return cls(settings=settings, first_version=run.first_version)

    @classmethod
    def read(cls, adapter: str) -> BaseRecord | None:
        """The record in a folder or under a hub id, if there is one."""
        file = None
        with suppress(OSError):
            file = cached_file(adapter, NAME)
        if file is None:
            return None
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(Path(file).read_bytes())
            if fields["version"] > _VERSION:
                raise OSError(f"{file} was written by a newer shardq; upgrade to use this adapter")
            if (record := cls(**fields))._is_sound():
                return record
        raise ValueError(f"{file} is damaged; copy it again from the run's folder")

    def _is_sound(self) -> bool:
        texts = self.revision, self.calibrated_base, self.fingerprint
        return (
            type(self.first_version) is int
            and set(self.settings) == set(_SETTINGS)
            and all(SETTINGS[name].accepts(self.settings[name]) for name in _SETTINGS)
            and all(isinstance(text, str | None) for text in texts)
        )

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def take_fingerprint(module: Any) -> str:
    """Of the 4-bit weights, less the embeddings and the head, which an adapter may replace.

    A collective.
    """
    shards.reshard(module)
    base = tree.base_model(module)
    ends = tuple(f"{name}." for name in tree.end_names(base))
    packed = {
        name: weight
        for name, weight in tree.base_state(base).items()
        if isinstance(shards.local(weight), NF4Tensor) and not name.startswith(ends)
    }
    # Without the names, which transformers changes between releases.
    digests = sorted(found["digest"] for found in fingerprint.take(packed).values())
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]
