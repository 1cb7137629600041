"""Writing the run's small files so that a kill or a full disk leaves the earlier version whole."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardq.hf.exports.writer import STAGING_PREFIX

Entry = dict[str, Any]


def write_whole(path: Path, content: str | bytes) -> None:
    staged = path.with_name(STAGING_PREFIX + path.name)
    try:
        with staged.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}; make room, then --resume") from error
    finally:
        staged.unlink(missing_ok=True)


class Log:
    """A file of JSON lines, each with its `step`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, entry: Entry) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(entry))
        except OSError as error:
            raise OSError(
                f"cannot write {self.path}: {error.strerror}; make room, then --resume"
            ) from error

    def read(self) -> list[Entry]:
        content = self.path.read_bytes() if self.path.exists() else b""
        try:
            # A kill can leave the last line unfinished.
            entries = [json.loads(line) for line in content.split(b"\n")[:-1]]
            return [{**entry, "step": operator.index(entry["step"])} for entry in entries]
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(
                f"{self.path} is damaged or another program's; move it, or choose another --out"
            ) from None

    def keep(self, wanted: Callable[[Entry], bool]) -> None:
        if self.path.exists():
            write_whole(self.path, b"".join(map(_line, filter(wanted, self.read()))))


def _line(entry: Entry) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode() + b"\n"
