"""What a run leaves for its user: adapters, exports, and the config that repeats it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardq import _world
from shardq._exports import CALIBRATED
from shardq.data.batches import Sequences
from shardq.finetune.report import card
from shardq.finetune.run import base_record, contents
from shardq.finetune.run.base_record import BaseRecord
from shardq.finetune.run.contents import BEST
from shardq.finetune.run.files import write_whole
from shardq.finetune.run.folder import RunFolder
from shardq.finetune.settings.kinds import without_folders
from shardq.finetune.settings.options import Options
from shardq.finetune.settings.record import held_out_score
from shardq.finetune.settings.repeat import REPEAT, config_text, file_text
from shardq.finetune.setup import calibration
from shardq.finetune.setup.model import tables_of
from shardq.hf import export
from shardq.hf.exports import api


@dataclass(frozen=True)
class Outputs:
    """Its methods are collectives."""

    folder: RunFolder
    options: Options
    module: Any
    tokenizer: Any
    generation: Any  # The settings under which the tuned model stops.
    base: BaseRecord
    train: Sequences  # A merged export in 4 bits is calibrated on some of these.

    def check_exports(self) -> None:
        """Refuse now what could not be written after the last step."""
        with _world.together(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The export itself will warn.
            for kind in self.options.export:
                try:
                    api.check_export(self.module, self.folder.path / kind, kind)
                except ValueError as error:
                    raise ValueError(f"--export {kind}: {error}") from error

    def write_config(self) -> None:
        with self.folder.writing():
            if _world.rank() == 0:
                write_whole(self.folder.path / REPEAT, file_text(self.options, self.base.revision))

    def keep_if_best(self, step: int, values: dict[str, float]) -> None:
        best = self.folder.record.best
        if best is None or held_out_score(values) < held_out_score(best):  # type: ignore[operator]
            # The record follows the files: after a kill between the two, this step comes again.
            self._export(BEST, "adapter", step)
            self.folder.note_best(step, values)

    def export_all(self, step: int) -> list[str]:
        # An export from an earlier launch is renewed too, or it would be older than the adapter.
        ours = contents.own_models(self.folder.path, self.folder.record, self.options.export)
        present = [kind for kind in ours if kind != BEST]
        kinds = _world.gather(list(dict.fromkeys([*self.options.export, *present])))[0]
        for kind in kinds:
            self._export(kind, kind, step)
        return kinds

    def _export(self, name: str, kind: Any, step: int) -> None:
        path = self.folder.path / name

        def add_files(staging: Path) -> None:
            save_tokenizer(self.tokenizer, staging)
            if kind == "adapter":
                self.generation.to_json_file(staging / "generation_config.json")
                (staging / base_record.NAME).write_text(self.base.text())
                (staging / card.NAME).write_bytes(self._card(path / card.NAME, step))

        batches = None
        if kind in CALIBRATED:
            batches = calibration.for_export(self.train, self.options)
        self.folder.take(name)
        try:
            export(self.module, path, format=kind, calibration=batches, add_files=add_files)
        except OSError as error:
            raise OSError(
                f"cannot write {path} ({error}); what it held is unchanged. Mend that, then "
                "add --resume"
            ) from error

    def _card(self, earlier: Path, step: int) -> bytes:
        kind = "reward" if self.options.reward else "loss"
        name = f"eval_{kind}"
        results = {e["step"]: e[name] for e in self.folder.metrics.read() if name in e}
        facts = {
            "Base model": f"`{without_folders(self.options.model)}`",
            "Its revision": self.base.revision and f"`{self.base.revision}`",
            "4-bit table": " or ".join(f"`{table}`" for table in tables_of(self.module))
            + ", calibrated" * bool(self.options.calibrate),
            "Data fingerprint": f"`{self.folder.record.settings['data']}`",
            "Step": step,
            f"Held-out {kind}": f"{results[step]:.4f}" if step in results else None,
        }
        return card.write(self.options, facts, config_text(self.options, to_publish=True), earlier)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is Exception:  # The only class that the Rust library has for a full disk.
            raise OSError(str(error)) from error
        raise
