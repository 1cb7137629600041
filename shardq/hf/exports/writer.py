"""Writing a model's folder a file at a time, so that it appears only when it is whole."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

FILE_BYTES = 1 << 30
STAGING_PREFIX = ".export-"
_CARD = "README.md"
_AFTER_STEM = r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"


class Writer:
    """Collects files in `staging`, a hidden folder inside `path`, until `commit`."""

    def __init__(self, path: Path, stem: str) -> None:
        """`stem` is how the names of the weight files start."""
        self._stem = stem
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.staging = path, Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=path))
        self._pending: dict[str, torch.Tensor] = {}
        self._files: list[list[str]] = []
        self._total_bytes = 0
        self._replaces_card = False
        self.open_files = ExitStack()
        self.stale: list[str] = []  # Files of an earlier export that must not outlive it.

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if sum(t.nbytes for t in self._pending.values()) + tensor.nbytes > FILE_BYTES:
                self._flush()
            self._pending[name] = tensor.cpu().contiguous()
            self._total_bytes += tensor.nbytes

    def add_files(self, write: Callable[[Path], object] | None) -> None:
        """A model card from `write` replaces an earlier one, which PEFT's blank form does not."""
        if write is None:
            return
        card = self.staging / _CARD
        form = card.read_bytes() if card.exists() else None
        card.unlink(missing_ok=True)
        write(self.staging)
        self._replaces_card = card.exists()
        if form and not self._replaces_card:
            card.write_bytes(form)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn safetensors' error for a full disk into the usual kind."""
        try:
            yield
        except SafetensorError as error:
            raise OSError(f"Cannot write the weights to {self.path}: {error}") from error

    def _flush(self) -> None:
        if not self._pending:
            return
        with self.writing():
            save_file(self._pending, self.staging / str(len(self._files)), {"format": "pt"})
        self._files.append(list(self._pending))
        self._pending = {}

    def commit(self) -> None:
        self._flush()
        count = len(self._files)
        only, index_name = f"{self._stem}.safetensors", f"{self._stem}.safetensors.index.json"
        names = [f"{self._stem}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for i, name in enumerate([only] if count == 1 else names):
            (self.staging / str(i)).rename(self.staging / name)
        if count > 1:
            places = {key: names[i] for i, keys in enumerate(self._files) for key in keys}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            (self.staging / index_name).write_text(json.dumps(index, indent=2))
        files = [f.relative_to(self.staging) for f in self.staging.rglob("*") if f.is_file()]
        if count:
            # The old index goes first and the new one comes last, so none mixes two exports.
            (self.path / index_name).unlink(missing_ok=True)
            for old in self.path.iterdir():
                if re.fullmatch(self._stem + _AFTER_STEM, old.name) and Path(old.name) not in files:
                    old.unlink(missing_ok=True)
        for name in self.stale:
            (self.path / name).unlink(missing_ok=True)
        for file in sorted(files, key=lambda f: f.name == index_name):
            target = self.path / file
            if file.name != _CARD or self._replaces_card or not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(self.staging / file, target)

    def close(self) -> None:
        with suppress(OSError):  # Closing writes, and the disk may be full.
            self.open_files.close()
        shutil.rmtree(self.staging, ignore_errors=True)


# The work that is left for the writing rank once the collectives before it are done.
Step = Callable[[Writer], None]
