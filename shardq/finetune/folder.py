"""The run's folder: who may write to it, its checkpoints and its metrics."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardq import _world
from shardq.checkpoint import CheckpointError, is_complete, load_checkpoint, save_checkpoint
from shardq.finetune.flags import EXPORTS
from shardq.finetune.options import Options
from shardq.finetune.step import Stepper
from shardq.hf.writer import STAGING_PREFIX

RUN_VERSION = 1
_KEPT_CHECKPOINTS = 2
# The flags that decide what is learned. The others may change from one launch to the next.
_SETTINGS = (
    *("model", "seq_len", "pack", "batch_size", "lr", "warmup", "weight_decay", "max_grad_norm"),
    *("lora_rank", "lora_alpha", "lora_targets", "seed", "dtype"),
)


class RunFolder:
    """Only rank 0 writes here, checkpoints and exports aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics = path / "metrics.jsonl"
        self._adds_end_token = True

    def adds_end_token(self, options: Options) -> bool:
        """Whether chats get the base model's end token. A run begun by 0.1.0 goes on without."""
        record = self._resumed_record(options)
        self._adds_end_token = record is None or bool(record.get("adds_end_token"))
        return self._adds_end_token

    def released_fingerprint(self, options: Options) -> str | None:
        """That of the data of the run to resume, if shardq 0.1.0 was the last to train it."""
        record = self._resumed_record(options)
        return record["settings"]["data"] if record and "adds_end_token" not in record else None

    def _resumed_record(self, options: Options) -> dict[str, Any] | None:
        if _may_resume(options) and self._checkpoints() and self._stored_settings():
            return json.loads((self.path / "run.json").read_text())
        return None

    @contextmanager
    def claim(
        self, options: Options, fingerprint: str, steps: int, former: str | None = None
    ) -> Iterator[None]:
        """Hold the folder for this run, unless it belongs to another.

        `former` is the fingerprint that an earlier version of shardq gave the same data.
        """
        settings = {name: getattr(options, name) for name in _SETTINGS}
        # Through JSON, to compare with stored ones.
        settings = json.loads(json.dumps({**settings, "data": fingerprint, "steps": steps}))
        token = self.path / f".shared-{_world.gather(uuid.uuid4().hex)[0]}"
        with ExitStack() as held:
            with _world.together():
                if _world.rank() == 0:
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        held.enter_context(FileLock(self.path / ".lock", timeout=0))
                    except Timeout:
                        raise FileExistsError(
                            f"{self.path} is in use by a running job; choose another --out"
                        ) from None
                    self._check({**settings, "data": former or fingerprint}, options)
                    for kind in EXPORTS:
                        for staging in self.path.glob(f"{kind}/{STAGING_PREFIX}*"):
                            shutil.rmtree(staging)  # Left by an export that was killed.
                    token.touch()
            shared = all(_world.gather(token.exists()))
            if _world.rank() == 0:
                token.unlink()
            if not shared:
                raise ValueError(f"--out {self.path} must be on a file system that all nodes share")
            self._settings = settings
            yield

    def _check(self, settings: dict[str, Any], options: Options) -> None:
        stored, trained = self._stored_settings(), any(entry["step"] for entry in self.history())
        exported = any((self.path / kind).exists() for kind in EXPORTS)
        if not (trained or exported or self._step_folders()):
            return  # Empty, or left by a launch that failed before its first step.
        if stored is None:
            raise FileExistsError(f"{self.path} holds other results; choose another --out")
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
        if changes := [
            f"{name.replace('_', '-')} was {stored[name]}, not {value}"
            for name, value in settings.items()
            if name not in free and stored[name] != value
        ]:
            raise FileExistsError(
                f"{self.path} holds another run ({'; '.join(changes)}); "
                "resume it with its own settings, or choose another --out"
            )

    def _stored_settings(self) -> dict[str, Any] | None:
        file = self.path / "run.json"
        if not file.exists():
            return None
        try:
            record = json.loads(file.read_text())
            if record["version"] <= RUN_VERSION:
                return {name: record["settings"][name] for name in (*_SETTINGS, "data", "steps")}
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(
                f"{file} is damaged or another program's; move it, or choose another --out"
            ) from None
        raise ValueError(f"{self.path} was written by a newer shardq; upgrade to resume it")

    def _checkpoints(self) -> list[Path]:
        """The finished ones, newest first."""
        return sorted(filter(is_complete, self._step_folders()), key=_step_of, reverse=True)

    def _step_folders(self) -> list[Path]:
        return [p for p in self.path.glob("checkpoints/step-*") if p.name[5:].isdigit()]

    def restore(self, stepper: Stepper) -> tuple[int, list[str]]:
        """Load the newest sound checkpoint. Returns its step, and why any were passed over."""
        step, failures = 0, {}
        for path in _world.gather(self._checkpoints() if _world.rank() == 0 else [])[0]:
            try:
                extra = load_checkpoint(path, stepper.model.module, stepper.optimizer)
            except CheckpointError as error:
                failures[path] = str(error)
                continue
            step = extra["step"]
            if extra["loss_scale"] is not None and stepper.scaled:
                stepper.loss_scale = extra["loss_scale"]
            break
        if failures and not step:
            raise ValueError(
                f"no checkpoint in {self.path} can be resumed: {next(iter(failures.values()))}"
            )
        if step > self._settings["steps"]:
            raise ValueError(f"{self.path} is already at step {step}; raise --steps or --epochs")
        with _world.together():
            if _world.rank() == 0:
                # Kept, since the failure may pass, but no longer counted among the newest.
                for path in failures:
                    path.rename(f"{path}.unreadable-{uuid.uuid4().hex[:6]}")
                record = {
                    "version": RUN_VERSION,
                    "settings": self._settings,
                    "adds_end_token": self._adds_end_token,
                }
                _replace(self.path / "run.json", json.dumps(record, indent=2) + "\n")
                # An evaluation at this very step is about to be repeated.
                kept = [e for e in self.history() if e["step"] + ("eval_loss" in e) <= step]
                _replace(self._metrics, "".join(json.dumps(entry) + "\n" for entry in kept))
        return step, list(failures.values())

    def save(self, stepper: Stepper, step: int) -> None:
        extra = {"step": step, "loss_scale": stepper.loss_scale if stepper.scaled else None}
        path = self.path / "checkpoints" / f"step-{step:06}"
        save_checkpoint(path, stepper.model.module, stepper.optimizer, extra, include_frozen=False)
        with _world.together():
            if _world.rank() == 0:
                kept = [p for p in self._checkpoints() if _step_of(p) <= step][:_KEPT_CHECKPOINTS]
                for other in set(self._step_folders()) - set(kept):
                    shutil.rmtree(other)

    def record(self, entry: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def history(self) -> list[dict[str, Any]]:
        text = self._metrics.read_text() if self._metrics.exists() else ""
        try:
            # A kill can leave the last line unfinished.
            entries = [json.loads(line) for line in text.split("\n")[:-1]]
            return [{"step": entry["step"], **entry} for entry in entries]
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(
                f"{self._metrics} is damaged or another program's; move it, or choose another --out"
            ) from None


def _may_resume(options: Options) -> bool:
    # A restarted worker gets the same command line, and not every node counts the restart.
    return options.resume or bool(int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")))


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _replace(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
