"""`shardq export`: an adapter and its base, in a format that other tools load."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from shardq import _world
from shardq._exports import CALIBRATED
from shardq.finetune.console import say
from shardq.finetune.run.outputs import save_tokenizer
from shardq.finetune.settings.record import RECORD
from shardq.finetune.setup import calibration, inputs
from shardq.finetune.subcommands.trained import Trained
from shardq.hf import export

# Names the format of an export of this command, which the next in that format may replace.
_MARK = ".shardq-export"
_RESULTS = ("config.json", "*.safetensors", "*.gguf", "Modelfile", RECORD)


def run(trained: Trained) -> None:
    options, format, out = trained.options, trained.request["format"], trained.request["out"]
    with _world.together():
        _check_folder(out, format)
    batches = None
    if format in CALIBRATED:
        if not trained.knows_data:
            raise ValueError(
                f"--format {format} rounds the merged weights to 4 bits, by how samples use them; "
                "pass --data with some like those that the adapter was trained on"
            )
        data = inputs.read_samples(options, trained.config, trained.tokenizer)
        batches = calibration.for_export(data.train, options)

    def add_files(staging: Path) -> None:
        save_tokenizer(trained.tokenizer, staging)
        (staging / _MARK).write_text(format)

    module = trained.load(needs_packed_base=format != "merged-original")
    export(module, out, format, calibration=batches, add_files=add_files)
    say("saved", str(out))


def _check_folder(out: Path, format: str) -> None:
    with suppress(OSError, ValueError):
        if (out / _MARK).read_text() == format:
            return
    if out.is_file():
        raise FileExistsError(f"--out {out} is a file; give a folder")
    if found := next((path for pattern in _RESULTS for path in out.glob(pattern)), None):
        raise FileExistsError(
            f"--out {out} holds {found.name}, which is not from an earlier export as {format}; "
            "choose another folder"
        )
