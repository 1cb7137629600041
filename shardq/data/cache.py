"""Folders that are filled once, found again by their key, and rebuilt if they were damaged."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

from shardq.data.read.files import digest

# Part of every cache key: raise it when the files, or the samples a record gives, change.
_CACHE_VERSION = 6
_LEASE_SECONDS = 60
_CHECKSUMS = "checksums.json"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)


def cached(root: Path, key: Any, fill: Callable[[Path], None]) -> Path:
    """The folder for `key` under `root`, filled by one process and never seen half written."""
    name = hashlib.sha256(json.dumps([_CACHE_VERSION, key]).encode()).hexdigest()[:24]
    try:
        _ensure(root / name, fill)
    except OSError as error:
        # `fill` reads data too. NumPy reports a short write with no error number.
        at = Path(os.fsdecode(error.filename)) if error.filename else None
        if not (at.is_relative_to(root) or at in root.parents if at else error.errno in _NO_ROOM):
            raise
        raise OSError(
            f"cannot write the cache in {root}: {error.strerror or error}; make room, or choose "
            "another --cache-dir"
        ) from error
    return root / name


def is_entry(path: Path) -> bool:
    """Whether `cached` made `path`, under whichever root."""
    named = re.fullmatch(r"[0-9a-f]{24}(\.partial|\.lease)?", path.name)
    return bool(named and (named[1] or (path / _CHECKSUMS).exists()))


def _ensure(folder: Path, fill: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Cluster file systems may lack flock, and a plain lock file would outlive a killed job.
    with SoftFileLease(folder.with_suffix(".lease"), lease_duration=_LEASE_SECONDS):
        if not _is_sound(folder):
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                (partial / _CHECKSUMS).write_text(_checksums(partial))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _checksums(folder: Path) -> str:
    # A folder may be the root of other caches, whose locks come and go.
    files = filter(Path.is_file, sorted(folder.iterdir()))
    paths = (path for path in files if not {".lock", ".lease"} & set(path.suffixes))
    return json.dumps({path.name: digest(path) for path in paths if path.name != _CHECKSUMS})


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUMS).read_bytes() == _checksums(folder).encode()
    except OSError:
        return False
