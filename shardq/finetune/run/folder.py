"""The run's folder: who may write to it, and its checkpoints."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardq import _world
from shardq.checkpoint import CheckpointError, is_complete, load_checkpoint, save_checkpoint, values
from shardq.checkpoint import folder as checkpoint_folder
from shardq.finetune.console import say
from shardq.finetune.run import contents, lock
from shardq.finetune.run.contents import BASE, BEST, GENERATIONS, METRICS, MODELS, PLOT, ROLLOUTS
from shardq.finetune.run.files import Log, write_whole
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings.options import Options
from shardq.finetune.settings.record import RECORD, NewerRun, Record, held_out_score
from shardq.finetune.settings.repeat import REPEAT
from shardq.hf.exports.writer import STAGING_PREFIX

PLOT_MARK = "Drawn by shardq"
_KEPT_CHECKPOINTS = 2
# The version of the run folder that each name came with.
_FIRST_WRITTEN = {METRICS: 1, GENERATIONS: 2, REPEAT: 2}


class RunFolder:
    """Only rank 0 reads and writes here, checkpoints and exports aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = Log(path / METRICS)
        self.generations = Log(path / GENERATIONS)
        self.rollouts = Log(path / ROLLOUTS)
        self._record_file = path / RECORD
        self._check_lock: Callable[[], None] = lambda: None

    def resumed(self, options: Options) -> Record | None:
        """The record of the run that this launch would continue. A collective."""
        found = None
        with _world.together():
            if _world.rank() == 0 and _may_resume(options) and self._checkpoints():
                found = self._stored()
        return _world.gather(found)[0]

    @contextmanager
    def claim(
        self, options: Options, config: Any, record: Record, repeat: str, former_data: str | None
    ) -> Iterator[None]:
        """Hold the folder for the run that `record` describes, unless it belongs to another.

        `repeat` is its config. `former_data` is the fingerprint that an earlier version of
        shardq gave the same data.
        """
        token = self.path / f".shared-{_world.gather(uuid.uuid4().hex)[0]}"
        self.record = record

        def take() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_lock = held.enter_context(lock.holding(self.path, self._say_waiting))
            as_stored = {**record.settings, "data": former_data or record.settings["data"]}
            stored = self._check(replace(record, settings=as_stored), options, config)
            self._clear_staging()
            if stored and self._checkpoints():
                self.record = replace(record, id=stored.id, best=stored.best)
                self._mark_models(stored, options)
            else:
                self._start_afresh(stored, options, config)
                write_whole(self.path / REPEAT, repeat)  # In place of that of an earlier launch.
            token.touch()

        with ExitStack() as held:
            _world.together_without_timeout(lambda: None if _world.rank() else take())
            shared = all(_world.gather(token.exists()))
            if _world.rank() == 0:
                token.unlink()
            if not shared:
                raise not_shared(self.path)
            self.record = _world.gather(self.record)[0]
            yield

    def _say_waiting(self) -> None:
        say("waiting", f"about {lock.LEASE_SECONDS:.0f} s, to see if the last job here is dead")

    def _clear_staging(self) -> None:
        """Delete what writes that were killed left behind."""
        for place in (".", *MODELS):
            for staged in (self.path / place).glob(f"{STAGING_PREFIX}*"):
                if staged.is_dir():
                    shutil.rmtree(staged)
                else:
                    staged.unlink()

    def _mark_models(self, stored: Record, options: Options) -> None:
        """Before the record is of a version whose models have marks."""
        for name in contents.own_models(self.path, stored, options.export):
            contents.mark(self.path / name, self.record)

    def _start_afresh(self, stored: Record | None, options: Options, config: Any) -> None:
        if stored and not stored.changes(self.record, config, {"steps"}):  # Killed before a save.
            best = stored.best if _may_resume(options) else None
            self.record = replace(self.record, id=stored.id, best=best)
            self._mark_models(stored, options)
        if stored and self.record.best is None:
            shutil.rmtree(self.path / BEST, ignore_errors=True)  # It is from before step 1.
        if contents.has_rollouts(stored):
            self.rollouts.path.unlink(missing_ok=True)
        write_whole(self._record_file, self.record.text())
        if stored and stored.settings.get("calibrate") and not self.record.settings["calibrate"]:
            shutil.rmtree(self.path / BASE, ignore_errors=True)

    def _check(self, record: Record, options: Options, config: Any) -> Record | None:
        """Refuse a folder with another run or a user's files; return its record, if any."""
        stored = self._stored()
        kinds = contents.claimed_exports(options)
        exported = any(contents.holds_files(self.path / kind) for kind in kinds)
        if stored is None and (exported or self._step_folders()):
            raise FileExistsError(f"{self.path} holds other results; choose another --out")
        if foreign := self._foreign_files(stored, options):
            raise contents.not_ours(foreign[0])
        self.generations.read()
        trained = any(entry["step"] for entry in self.metrics.read())
        trained |= bool(stored and stored.best and stored.best["step"])  # A restart clears the log.
        if stored is None or not (trained or exported or self._step_folders()):
            return stored  # Empty, or left by a launch that failed before its first step.
        if exported and not self._checkpoints():
            raise FileExistsError(
                f"{self.path} holds a finished run, and no checkpoint to resume it from; "
                "choose another --out"
            )
        if not _may_resume(options):
            raise FileExistsError(
                f"{self.path} holds another run; pass --resume to continue it, "
                "or choose another --out"
            )
        # A checkpoint recognises its base by the weights, wherever they have moved.
        free = {"steps", "model" if self._checkpoints() else "steps"} if options.resume else set()
        if changes := stored.changes(record, config, free):
            raise FileExistsError(
                f"{self.path} holds another run ({'; '.join(changes)}); "
                "give only --out and --resume for its own settings, or choose another --out"
            )
        return stored

    def _foreign_files(self, stored: Record | None, options: Options) -> list[Path]:
        """What lies where a run writes, although none has written there."""
        version = stored.version if stored else 0
        names = [name for name, since in _FIRST_WRITTEN.items() if version < since]
        if stored is None or not self.may_draw_plot(stored):
            names.append(PLOT)
        if options.generations and not contents.has_rollouts(stored):
            names.append(ROLLOUTS)
        ours = contents.own_models(self.path, stored, options.export) if stored else []
        models = [BEST, *contents.claimed_exports(options)]
        names += [n for n in models if n not in ours and contents.holds_files(self.path / n)]
        return [self.path / name for name in names if (self.path / name).exists()]

    def may_draw_plot(self, record: Record) -> bool:
        """The plot is written last, so a user may have had time to put one in its place."""
        plot = self.path / PLOT
        unmarked_is_ours = record.first_version == 1 and (self.path / "adapter").exists()
        return not plot.exists() or unmarked_is_ours or PLOT_MARK.encode() in plot.read_bytes()

    def _stored(self) -> Record | None:
        """The folder's record: `run.json`, or else the copy in a checkpoint."""
        try:
            found = self._in_record_file() or self._in_checkpoints()
        except NewerRun:
            raise ValueError(
                f"{self.path} was written by a newer shardq; upgrade to resume it"
            ) from None
        if found is None and self._record_file.exists():
            raise FileExistsError(
                f"{self._record_file} is damaged or another program's, and no checkpoint holds a "
                "copy; choose another --out"
            )
        return found

    def _in_record_file(self) -> Record | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return Record.parse(self._record_file.read_bytes())
        return None

    def _in_checkpoints(self) -> Record | None:
        for path in self._checkpoints():
            with suppress(CheckpointError):
                manifest = checkpoint_folder.read(path)
                checkpoint_folder.verify(manifest, 0, 1)
                extra = values.read(manifest.data)["extra"]
                if isinstance(extra, dict) and extra.keys() >= {"step", "loss_scale"}:
                    return Record.parse(extra["run"]) if "run" in extra else Record.of_version_1({})
        return None

    def _checkpoints(self) -> list[Path]:
        """The finished ones, newest first."""
        return sorted(filter(is_complete, self._step_folders()), key=_step_of, reverse=True)

    def _step_folders(self) -> list[Path]:
        return [p for p in self.path.glob("checkpoints/step-*") if p.name[5:].isdigit()]

    def restore(self, stepper: Stepper, total: int) -> int:
        """Load the newest sound checkpoint, and return its step."""
        step, failures = 0, {}
        for path in _world.gather(self._checkpoints() if _world.rank() == 0 else [])[0]:
            try:
                extra = load_checkpoint(path, stepper.model.module, stepper.optimizer)
            except CheckpointError as error:
                failures[path] = str(error)
                continue
            step = extra["step"]
            stepper.restore(extra)
            break
        if failures and not step:
            raise ValueError(
                f"no checkpoint in {self.path} can be resumed: {next(iter(failures.values()))}"
            )
        if step > total:
            raise ValueError(f"{self.path} is already at step {step}; raise --steps or --epochs")
        with self.writing():
            if _world.rank() == 0:
                # Kept, since the failure may pass, but no longer counted among the newest.
                for path in failures:
                    _set_aside(path)
                self._renew_record_file()
                # An evaluation at this very step is about to be repeated.
                self.metrics.keep(lambda e: e["step"] + (held_out_score(e) is not None) <= step)
                if contents.has_rollouts(self.record):
                    self.rollouts.keep(lambda entry: entry["step"] <= step)
                self.generations.keep(lambda entry: entry["step"] < step)
        say("set aside", *failures.values())
        return step

    def _renew_record_file(self) -> None:
        if self._in_record_file() is None:
            copy = self._in_checkpoints()
            say(
                "note",
                f"{self._record_file} was missing or damaged, and is written again; "
                + (
                    "the flags match the copy in the checkpoint"
                    if copy and copy.version > 1
                    else "the checkpoints hold no copy, so check that flags and data are as before"
                ),
            )
            if self._record_file.exists():
                _set_aside(self._record_file)
        write_whole(self._record_file, self.record.text())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For a block without collectives that changes the folder. Its errors reach all ranks."""
        with _world.together():
            self._check_lock()
            yield

    def take(self, name: str) -> None:
        """Make sure that the run may write the model `name`: a user may have saved one since."""
        with self.writing():
            if _world.rank() == 0:
                path = self.path / name
                if contents.holds_files(path) and not contents.is_marked(path, self.record):
                    raise contents.not_ours(path)
                contents.mark(path, self.record)

    def save(self, stepper: Stepper, step: int) -> None:
        with self.writing():
            pass  # The lock is still this job's.
        extra = {"step": step, "run": self.record.text(), **stepper.state()}
        path = self.path / "checkpoints" / f"step-{step:06}"
        save_checkpoint(path, stepper.model.module, stepper.optimizer, extra, include_frozen=False)
        with self.writing():
            if _world.rank() == 0:
                kept = [p for p in self._checkpoints() if _step_of(p) <= step][:_KEPT_CHECKPOINTS]
                for other in set(self._step_folders()) - set(kept):
                    # The manifest goes first, so that a kill leaves nothing that looks whole.
                    (other / checkpoint_folder.MANIFEST).unlink(missing_ok=True)
                    shutil.rmtree(other)

    def note_best(self, step: int, values: dict[str, float]) -> None:
        name = "eval_reward" if "eval_reward" in values else "eval_loss"
        self.record = replace(self.record, best={"step": step, name: values[name]})
        with self.writing():
            if _world.rank() == 0:
                write_whole(self._record_file, self.record.text())


def not_shared(path: Path) -> ValueError:
    return ValueError(f"--out {path} must be on a file system that all nodes share")


def _may_resume(options: Options) -> bool:
    # A restarted worker gets the same command line, and not every node counts the restart.
    return options.resume or bool(int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")))


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _set_aside(path: Path) -> None:
    path.rename(f"{path}.unreadable-{uuid.uuid4().hex[:6]}")
