"""The checkpoint folder: a manifest with checksums that points to one data folder.

A save fills a new data folder and then replaces the manifest in one rename, so at every moment the
manifest describes a whole checkpoint. Nothing but shardq's own data folders is ever deleted.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from shardq.checkpoint.errors import CheckpointError

VERSION = 1
MANIFEST = "shardq-checkpoint.json"
_DATA_NAME = re.compile(r"shardq-data-[0-9a-f]{12}")
_REMEDY = "Restore the file or load an earlier checkpoint."


class FileRecord(TypedDict):
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    data: Path
    files: dict[str, FileRecord]


def is_complete(path: str | os.PathLike[str]) -> bool:
    """Whether a save finished at `path`. Needs no other rank, and does not look for damage."""
    return (Path(path) / MANIFEST).is_file()


def begin(path: Path) -> Path:
    """Make an empty data folder in `path`, after clearing what interrupted saves left there."""
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file, but a checkpoint is a folder. Use another path.")
    path.mkdir(parents=True, exist_ok=True)
    discard_unused(path)
    data = path / f"shardq-data-{uuid.uuid4().hex[:12]}"
    data.mkdir()
    return data


def seal(file: Path) -> FileRecord:
    """Force a finished file to disk and return its size and checksum."""
    _sync(file)
    return {"bytes": file.stat().st_size, "sha256": sha256(file)}


def commit(manifest: Manifest) -> None:
    """Make a filled data folder the checkpoint."""
    data, path = manifest.data, manifest.data.parent
    for name in manifest.files:
        if not (data / name).is_file():
            raise CheckpointError(
                f"{data / name} was written by another rank but rank 0 cannot see it. "
                "Save to one path, on a file system that all ranks share."
            )
    fields = {"version": VERSION, "data": data.name, "files": manifest.files}
    draft = data / MANIFEST
    text = json.dumps({**fields, "sha256": _digest(fields)}, indent=1, sort_keys=True)
    draft.write_text(text + "\n")
    for written in (draft, data, path):
        _sync(written)
    draft.replace(path / MANIFEST)
    # The earlier data is deleted next, so the rename has to survive a power cut first.
    _sync(path)


def discard_unused(path: Path) -> None:
    """Delete the data folders that the manifest does not point to."""
    try:
        used = read(path).data.name if is_complete(path) else None
    except CheckpointError:
        return  # Any of them may be the one worth rescuing.
    for entry in path.iterdir():
        if _DATA_NAME.fullmatch(entry.name) and entry.name != used:
            shutil.rmtree(entry, ignore_errors=True)


def read(path: Path) -> Manifest:
    file = path / MANIFEST
    if not file.is_file():
        hint = "Give the folder of a finished save_checkpoint call."
        if (path / ".metadata").exists():
            hint = "This is a plain DCP folder: load it with torch.distributed.checkpoint.load."
        raise CheckpointError(f"There is no checkpoint at {path}: {file} is missing. {hint}")
    try:
        fields = json.loads(file.read_bytes())
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{file} has format version {fields['version']}, but this shardq reads up to "
                f"version {VERSION}. Upgrade shardq."
            )
        if fields.pop("sha256") != _digest(fields):
            raise ValueError("its checksum does not match")
        return Manifest(path / fields["data"], fields["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{file} is damaged ({error}). {_REMEDY}") from error


def verify(manifest: Manifest, rank: int, world_size: int) -> None:
    """Check the size of every file, and the contents of this rank's share of them."""
    for name, record in manifest.files.items():
        file = manifest.data / name
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. {_REMEDY}")
        if (size := file.stat().st_size) != record["bytes"]:
            raise CheckpointError(
                f"{file} has {size} bytes but was saved with {record['bytes']}. {_REMEDY}"
            )
    for name in sorted(manifest.files)[rank::world_size]:
        file = manifest.data / name
        if sha256(file) != manifest.files[name]["sha256"]:
            raise CheckpointError(f"{file} is damaged (its checksum does not match). {_REMEDY}")


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 22):
            digest.update(piece)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
