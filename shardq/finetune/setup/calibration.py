"""--calibrate: the samples that it takes, and the base that it stores in the run's folder.

The calibrated bytes depend on the number of ranks and on the hardware, as any long sum does. So
they are made once, and every later launch reads them.
"""

from __future__ import annotations

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from shardq import _world
from shardq.checkpoint import (
    CheckpointError,
    fingerprint,
    folder,
    load_checkpoint,
    save_checkpoint,
    values,
)
from shardq.data.batches import Sequences
from shardq.finetune.console import say
from shardq.finetune.run.contents import BASE
from shardq.finetune.settings.options import Options
from shardq.hf import calibration, tree
from shardq.hf.adapters import lora_weights
from shardq.hf.load.as_stored import source_format
from shardq.hf.load.catalog import Catalog, Entry
from shardq.quantize.batches import read_batches

# For a merged 4-bit export of a run without --calibrate.
_DEFAULT_SAMPLES = 128
# Short samples share a batch up to this size, since each batch costs a pass over the moments.
_BATCH_TOKENS = 2048


def choose(train: Sequences, count: int) -> list[dict[str, torch.Tensor]]:
    """Batches of `count` training samples, or of all. They are in random order already."""
    places = np.linspace(0, len(train.order), min(count, len(train.order)), endpoint=False)
    samples = [train.corpus[train.order[int(place)]][0].astype(np.int64) for place in places]
    groups: list[list[torch.Tensor]] = []
    for ids in sorted(samples, key=len, reverse=True):
        if not groups or (len(groups[-1]) + 1) * len(groups[-1][0]) > _BATCH_TOKENS:
            groups.append([])
        groups[-1].append(torch.from_numpy(ids))
    return [
        {
            "input_ids": pad_sequence(group, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, group)), batch_first=True),
        }
        for group in groups
    ]


def for_export(train: Sequences, options: Options) -> list[dict[str, torch.Tensor]]:
    return choose(train, options.calibrate or _DEFAULT_SAMPLES)


def calibrated_weights(module: Any) -> nn.Module:
    """The weights of `module` that a run's calibrated base holds, under their names there."""
    with _world.together():
        return _as_stored(_improvable(tree.base_model(module))[2])


def _improvable(base: Any) -> tuple[Any, dict[str, Entry], dict[str, torch.Tensor]]:
    """A blank copy of `base`, its checkpoint's tensors, and the weights to calibrate."""
    source, blank = base.hf_quantizer.folder, tree.blank_copy(base)
    entries = Catalog(source, blank, source_format(source)).entries
    return blank, entries, calibration.improvable(blank, tree.base_state(base), entries)


def _as_stored(weights: dict[str, torch.Tensor]) -> nn.Module:
    return nn.ParameterDict({name.replace(".", "/"): weight for name, weight in weights.items()})


def apply_(
    module: Any,
    options: Options,
    train: Sequences,
    device: torch.device,
    resuming: bool,
) -> None:
    """Give the freshly loaded `module` the run's calibrated base. A collective."""
    if not options.calibrate:
        return
    base, path = tree.base_model(module), options.out / BASE
    with _world.together():
        blank, entries, weights = _improvable(base)
        batches = choose(train, options.calibrate)
        checked = read_batches(batches, blank)
    if not weights:
        raise ValueError(
            f"--calibrate needs 16-bit weights, but {options.model} is stored in 4 bits and keeps "
            "its values; use the original model, or leave --calibrate out"
        )
    stored = _as_stored(weights)
    if resuming:
        _restore(path, stored)
        say("base", f"calibrated, from {path}")
    else:
        # Of the plain weights and the samples: a launch that ended early may have had others.
        facts = fingerprint.take(weights), [batch["input_ids"].tolist() for batch in batches]
        origin = hashlib.sha256(repr(facts).encode()).hexdigest()
        if _reuse(path, origin, stored):
            say("base", f"calibrated, from {path}")
        else:
            masks = [batch["attention_mask"] for batch in batches]
            samples, tokens = sum(map(len, masks)), sum(int(mask.sum()) for mask in masks)
            say("base", f"calibrating on {samples:,} samples, {tokens:,} tokens")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                calibration.calibrate_(base, entries, checked, device)
            say("note", *dict.fromkeys(str(warning.message) for warning in caught))
            save_checkpoint(path, stored, extra=origin)
    if options.dora and not options.adapter:  # Its magnitudes start as the base's norms.
        with torch.no_grad():
            lora_weights.initialise(base, options.seed)


def _restore(path: Path, stored: nn.Module) -> None:
    try:
        load_checkpoint(path, stored)
    except CheckpointError as error:
        raise CheckpointError(
            f"the run's checkpoints were trained on the base in {path}, which cannot be read "
            f"({error}); restore that folder, or start again with another --out"
        ) from error


def _reuse(path: Path, origin: str, stored: nn.Module) -> bool:
    """Load what an earlier launch stored, if it is whole and was made from the same."""
    found = None
    with suppress(CheckpointError):
        found = values.read(folder.read(path).data)["extra"]
    if all(_world.gather(found == origin)):
        with suppress(CheckpointError):  # Checksums are verified before anything changes.
            load_checkpoint(path, stored)
            return True
    return False
