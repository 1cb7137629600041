"""A benchmark's results: JSON and Markdown tables, with the machine they came from."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_PACKAGES = (
    *("shardq", "torch", "triton", "bitsandbytes", "torchao", "transformers", "peft"),
    *("unsloth", "liger-kernel"),
)


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    return result


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


class Report:
    """Named tables of rows. The files are rewritten at every row, so a crash loses nothing."""

    def __init__(self, name: str, out: Path, device: torch.device | None = None) -> None:
        self.name, self.out = name, out
        self.tables: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.failures: dict[str, str] = {}
        self.machine = _describe_machine(device or default_device())
        self._writes = os.environ.get("RANK", "0") == "0"

    def add(self, table: str, row: dict[str, Any]) -> None:
        self.tables.setdefault(table, []).append(row)
        self._write()

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        """Record a failure in the block and carry on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (one case must not cost the others' results)
            summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:300]
            if summary not in self.failures.values():
                traceback.print_exc()
            self.failures[case] = summary
            self._write()

    def finish(self) -> None:
        """Print the tables, and exit with an error if a case failed."""
        self._write()
        if self._writes:
            print(self._markdown(), flush=True)
        if self.failures:
            sys.exit(1)

    def _write(self) -> None:
        if not self._writes:
            return
        self.out.mkdir(parents=True, exist_ok=True)
        fields = {name: getattr(self, name) for name in ("machine", "notes", "tables", "failures")}
        (self.out / f"{self.name}.json").write_text(json.dumps(fields, indent=1) + "\n")
        (self.out / f"{self.name}.md").write_text(self._markdown())

    def _markdown(self) -> str:
        facts = ", ".join(f"{key} {value}" for key, value in self.machine.items() if value)
        parts = [f"# {self.name}", facts, *self.notes]
        for title, rows in self.tables.items():
            columns = list(dict.fromkeys(key for row in rows for key in row))
            lines = [columns, ["---"] * len(columns)]
            lines += [[_cell(row.get(key)) for key in columns] for row in rows]
            parts += [f"## {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
        if self.failures:
            failures = (f"- {case}: {error}" for case, error in self.failures.items())
            parts += ["## Failed", "\n".join(failures)]
        return "\n\n".join(parts) + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def _describe_machine(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "device": f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    }
    if device.type == "cuda":
        facts |= {"device": torch.cuda.get_device_name(device), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts | {"arguments": shlex.join(sys.argv[1:])}
