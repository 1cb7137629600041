"""From an adapter or a run's folder to the model that was trained."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from shardq import _world
from shardq.checkpoint import load_checkpoint
from shardq.finetune.console import say
from shardq.finetune.run import base_record
from shardq.finetune.run.base_record import BaseRecord
from shardq.finetune.run.contents import BASE, BEST
from shardq.finetune.settings import repeat
from shardq.finetune.settings.options import SETTINGS, Options, build
from shardq.finetune.settings.record import RECORD, Record
from shardq.finetune.settings.subcommands import Request
from shardq.finetune.setup import base, calibration, inputs
from shardq.finetune.setup.model import load_module

_ADAPTERS = ("adapter", BEST)
# The run's settings that choose its samples, and those that say how any data is read.
_SAMPLES = ("data", "data_weights", "eval_data", "eval_size", "seed", "prompts", "out")
_READING = ("columns", "txt", "disliked", "seq_len", "pack", "dpo_beta", "batch_size")
# How the run treats its data, if it has a reward or a teacher.
_OBJECTIVE = tuple(name for name, setting in SETTINGS.items() if setting.needs)
# With one of these, the user has asked for another base than that of the run.
_OTHER_BASE = {"model", "table", "quantize_embeddings", "dtype", "uncalibrated"}


@dataclass(frozen=True)
class Trained:
    request: Request
    options: Options
    config: Any
    tokenizer: Any
    device: torch.device
    record: BaseRecord | None
    knows_data: bool  # Whether `options` name data: that of --data, or the run's.
    run: Path | None

    def load(self, needs_packed_base: bool = True) -> Any:
        """The adapter on its base, with the run's stop tokens. A collective."""
        options, calibrated = self.options, None
        if needs_packed_base and options.calibrate and not self.request["uncalibrated"]:
            with _world.together():
                calibrated = self._find_calibrated_base()
        module = load_module(options, self.config, self.device)
        if calibrated:
            load_checkpoint(calibrated, calibration.calibrated_weights(module))
        say("adapter", str(options.adapter))
        say("base", options.model + f", calibrated, from {calibrated}" * bool(calibrated))
        if needs_packed_base:
            self._check_base(module)
        with _world.together(), suppress(OSError):  # PEFT alone writes no such file.
            generation = GenerationConfig.from_pretrained(options.adapter)
            module.get_base_model().generation_config = generation
        return module

    def _find_calibrated_base(self) -> Path:
        adapter = Path(str(self.options.adapter))
        places = [adapter / BASE, adapter.resolve().parent / BASE] if adapter.is_dir() else []
        if self.record and self.record.calibrated_base:
            # An adapter that was copied out of its run may now lie beside another run's base.
            places.insert(2 if _run_of(adapter) else 1, Path(self.record.calibrated_base))
        if found := next(filter(Path.is_dir, places), None):
            return found
        raise FileNotFoundError(
            f"{adapter} was trained on a calibrated base, which its run kept in {places[-1]}; "
            f"copy the run's {BASE} folder into the adapter's, or pass --uncalibrated for a base "
            "that differs a little"
        )

    def _check_base(self, module: Any) -> None:
        if self.record is None:
            say(
                "note",
                f"the adapter has no {base_record.NAME}, so its base is taken to be uncalibrated, "
                f"with --table {self.options.table}",
            )
        elif self.record.fingerprint not in (None, base_record.take_fingerprint(module)):
            problem = "the base's weights are not those that the adapter was trained on"
            if not _OTHER_BASE & self.request.given.keys():
                also = f" and the run's own {BASE}" if self.options.calibrate else ""
                raise ValueError(
                    f"{problem}; restore {self.options.model}{also}, or name a base with --model "
                    "to use it all the same"
                )
            say("warning", problem)


def find(request: Request, device: torch.device) -> Trained:
    """Read everything but the weights. A collective."""
    with _world.together():
        adapter = _adapter_in(request.source)
        run, record = _run_of(Path(adapter)), BaseRecord.read(adapter)
        if record is None and run and (stored := Record.read(run)):
            record = BaseRecord.of_run(stored)
        of_run = repeat.read(run).values if run else {}
        kept = (*_READING, *(() if "data" in request.given else _SAMPLES))
        if request.name == "eval" or (request.name == "export" and "data" not in request.given):
            kept += _OBJECTIVE
        values = {name: of_run[name] for name in kept if name in of_run}
        if request.given.keys() & {"reward", "teacher", "dpo_beta"}:  # In place of the run's.
            replaced = {*_OBJECTIVE, "dpo_beta"} - {"max_new_tokens", "temperature"}
            values = {name: value for name, value in values.items() if name not in replaced}
        values |= record.settings if record else {}
        values |= {n: v for n, v in request.given.items() if n in SETTINGS and n != "out"}
        options = build(values | {"adapter": adapter}, {"adapter": "ADAPTER"})
        options = base.choose(options, check_data=False)
        if record:
            revision = None if "model" in request.given else record.revision
            options = replace(options, first_version=record.first_version, revision=revision)
        config, options = inputs.read_config(options)
        tokenizer, options = inputs.read_tokenizer(options)
    knows_data = bool(of_run) or "data" in request.given
    options = inputs.fit_device(options, device)
    return Trained(request, options, config, tokenizer, device, record, knows_data, run)


def _adapter_in(source: str) -> str:
    """A run's folder stands for its last adapter, or for its best if it has not finished."""
    folder = Path(source)
    if not folder.exists() and folder.name == BEST and (folder.parent / RECORD).exists():
        raise FileNotFoundError(
            f"the run in {folder.parent} has no {BEST}/, which needs held-out data and an "
            f"evaluation; give {folder.parent} itself, or train with --eval-size"
        )
    if not folder.exists() and base.may_be_on_hub(source, is_data=False):
        return source
    if not folder.exists():
        raise FileNotFoundError(f"no such adapter or run: {os.path.abspath(source)}")
    for path in (folder, *(folder / name for name in _ADAPTERS)):
        if (path / ADAPTER_CONFIG_NAME).is_file():
            return str(path)
    if (folder / RECORD).exists():
        raise FileNotFoundError(
            f"the run in {source} has no adapter yet; finish it: shardq --out {source} --resume"
        )
    raise FileNotFoundError(
        f"{source} holds neither an {ADAPTER_CONFIG_NAME} nor a run; give the folder that was a "
        f"run's --out, or its adapter/ or {BEST}/"
    )


def _run_of(adapter: Path) -> Path | None:
    folder = adapter.resolve()
    in_run = folder.name in _ADAPTERS and folder.is_dir() and (folder.parent / RECORD).exists()
    return folder.parent if in_run else None
