"""What a run leaves for its user: adapters, exports, and the config that repeats it."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardq import _world
from shardq.data.batches import Sequences
from shardq.finetune.report import card
from shardq.finetune.run.files import write_whole
from shardq.finetune.run.folder import BEST, REPEAT, RunFolder
from shardq.finetune.settings import config
from shardq.finetune.settings.flags import EXPORTS, Flags
from shardq.finetune.settings.options import ADAPTER_SHAPE, SAMPLE, Options
from shardq.finetune.setup import calibration
from shardq.hf import export

# These say how to launch, not what to run.
_NOT_REPEATED = ("config", "resume", "dry_run", "plan", "cache_dir")
# Left to the next machine, unless the user chose them.
_FITTED = ("micro_batch_size", "activations", "shard_size")


def config_text(options: Options) -> str:
    """Every setting, defaults too since those may change, with paths that work from anywhere."""
    left_out = {*_NOT_REPEATED, *(name for name in _FITTED if name not in options.given)}
    left_out |= {"epochs"} if options.steps else set()
    left_out |= {"data"} if options.data == (str(SAMPLE),) else set()
    left_out |= set(ADAPTER_SHAPE) - options.given if options.adapter else set()
    values = asdict(options)
    for name in ("model", "adapter", "out", "chat_template", "prompts"):
        values[name] = values[name] and _absolute(values[name])
    for name in ("data", "eval_data"):
        values[name] = values[name] and tuple(map(_absolute, values[name]))
    names = (name for name in Flags().actions if name not in left_out)
    return config.dump({name: values[name] for name in names if values[name] not in (None, (), "")})


def _absolute(source: str | Path) -> str:
    """A hub id stays as it is."""
    return os.path.abspath(source) if os.path.exists(source) else str(source)


@dataclass(frozen=True)
class Outputs:
    """Its methods are collectives."""

    folder: RunFolder
    options: Options
    module: Any
    tokenizer: Any
    generation: Any  # The settings under which the tuned model stops.
    revision: str | None
    train: Sequences  # A merged export in 4 bits is calibrated on some of these.

    def write_config(self) -> None:
        with self.folder.writing():
            if _world.rank() == 0:
                header = f"# To repeat this run: shardq --config {REPEAT} --out ANOTHER_FOLDER\n"
                header += f"# The model was at revision {self.revision}.\n" * bool(self.revision)
                write_whole(self.folder.path / REPEAT, header + config_text(self.options))

    def keep_if_best(self, step: int, eval_loss: float) -> None:
        best = self.folder.record.best
        if best is None or eval_loss < best["eval_loss"]:
            # The record follows the files: after a kill between the two, this step comes again.
            self._export(BEST, "adapter", step)
            self.folder.note_best(step, eval_loss)

    def export_all(self, step: int) -> list[str]:
        # An export from an earlier launch is renewed too, or it would be older than the adapter.
        present = [kind for kind in EXPORTS if (self.folder.path / kind).exists()]
        kinds = _world.gather(list(dict.fromkeys([*self.options.export, *present])))[0]
        for kind in kinds:
            self._export(kind, kind, step)
        return kinds

    def _export(self, name: str, kind: Any, step: int) -> None:
        path = self.folder.path / name

        def add_files(staging: Path) -> None:
            _save_tokenizer(self.tokenizer, staging)
            if kind == "adapter":
                self.generation.to_json_file(staging / "generation_config.json")
                (staging / card.NAME).write_bytes(self._card(path / card.NAME, step))

        batches = None
        if kind == "merged-bitsandbytes":
            count = self.options.calibrate or calibration.DEFAULT_SAMPLES
            batches = calibration.choose(self.train, count)
        self.folder.require_lock()
        try:
            export(self.module, path, format=kind, calibration=batches, add_files=add_files)
        except OSError as error:
            raise OSError(
                f"cannot write {path} ({error}); what it held is unchanged. Mend that, then "
                "add --resume"
            ) from error

    def _card(self, earlier: Path, step: int) -> bytes:
        losses = {e["step"]: e["eval_loss"] for e in self.folder.metrics.read() if "eval_loss" in e}
        facts = {
            "Base model": f"`{self.options.model}`",
            "Its revision": self.revision and f"`{self.revision}`",
            "Data fingerprint": f"`{self.folder.record.settings['data']}`",
            "Step": step,
            "Held-out loss": f"{losses[step]:.4f}" if step in losses else None,
        }
        return card.write(self.options, facts, config_text(self.options), earlier)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is Exception:  # The only class that the Rust library has for a full disk.
            raise OSError(str(error)) from error
        raise
