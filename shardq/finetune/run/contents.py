"""The names in a run's folder, and how to tell a run's outputs from a user's files."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from shardq.data import cache
from shardq.finetune.run.files import write_whole
from shardq.finetune.settings.options import EXPORTS, Options
from shardq.finetune.settings.record import RECORD, Record
from shardq.finetune.settings.repeat import REPEAT, read
from shardq.hf.exports.writer import STAGING_PREFIX

BASE, BEST, PLOT = "calibrated-base", "best", "training.png"
METRICS, GENERATIONS, ROLLOUTS = "metrics.jsonl", "generations.jsonl", "rollouts.jsonl"
MODELS = (BEST, *EXPORTS)
# Runs have always claimed these. A folder named like a later format may be the user's own.
_ALWAYS_CLAIMED = ("adapter", "merged", "bitsandbytes", "merged-bitsandbytes")
_ALL = {RECORD, REPEAT, METRICS, GENERATIONS, PLOT, BASE, *MODELS}
_ALL |= {"checkpoints", "tensorboard", "wandb"}
# In each of MODELS that the run wrote. Nothing else tells it from one that a user saved there.
_MARK = ".shardq-run"


def is_output(options: Options, path: Path) -> bool:
    """Whether `path`, found in a folder of data, is a cache's or what some run wrote."""
    if cache.is_entry(path):
        return True
    if path.name == ROLLOUTS:
        return has_rollouts(Record.read(path.parent))
    if path.name not in _ALL and not path.name.startswith(f"{RECORD}.unreadable"):
        return False
    if path.parent.resolve() == options.out.resolve():
        return True
    return Record.read(path.parent) is not None


def has_rollouts(record: Record | None) -> bool:
    """Other runs leave a file of that name to the user."""
    return bool(record and record.settings.get("generations"))


def claimed_exports(options: Options) -> list[str]:
    return [name for name in EXPORTS if name in (*_ALWAYS_CLAIMED, *options.export)]


def holds_files(folder: Path) -> bool:
    if not folder.is_dir():
        return folder.exists()
    return any(not path.name.startswith((STAGING_PREFIX, _MARK)) for path in folder.iterdir())


def is_marked(folder: Path, record: Record) -> bool:
    with suppress(OSError):
        return (folder / _MARK).read_bytes() == _mark(folder, record)
    return False


def mark(folder: Path, record: Record) -> None:
    if not is_marked(folder, record):
        folder.mkdir(exist_ok=True)
        write_whole(folder / _MARK, _mark(folder, record))


def _mark(folder: Path, record: Record) -> bytes:
    return f"{folder.name} of run {record.id}\n".encode()


def own_models(out: Path, record: Record, exports: tuple[str, ...]) -> list[str]:
    """Those of MODELS that the run of `record` wrote. `exports` are what this launch asks for."""
    if record.version >= 3:
        return [name for name in MODELS if is_marked(out / name, record)]
    # Earlier versions left no marks, and wrote the other exports after the adapter.
    names = [BEST] if record.best else []
    if (out / "adapter").exists():
        with suppress(ValueError):
            exports = read(out).values.get("export", exports)
        names += ["adapter", *exports]
    return [name for name in MODELS if name in names and (out / name).is_dir()]


def not_ours(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} is not this run's, and would be overwritten; move it, or choose another --out"
    )
