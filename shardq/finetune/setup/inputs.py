"""Reading what a run starts from, short of the weights: the config, the tokenizer and the data."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    CONFIG_NAME,
    cached_file,
    extract_commit_hash,
)

from shardq import _world
from shardq.checkpoint.folder import sha256
from shardq.finetune.console import say
from shardq.finetune.rl.rewards import names_of
from shardq.finetune.run.source import count_steps
from shardq.finetune.settings.options import Options, check_room, fit_hardware, fit_model
from shardq.finetune.settings.record import Record
from shardq.finetune.setup import base, stop_tokens
from shardq.finetune.setup.adapter import adapter_for, stored_folder
from shardq.finetune.setup.data import Data, prepare, released_fingerprint, tokenizer_for
from shardq.finetune.setup.parallelism import check_family
from shardq.hf.formats.schemes import saved_format
from shardq.hf.load import classes

_HIGH_DPO_RATE = 1e-4


def read_config(options: Options) -> tuple[Any, Options]:
    with base.blaming_path(options, "model"):
        config = classes.read_config(options.model, revision=options.revision)
    saved_format(config)  # Refuses a format that cannot be read, before any weight is fetched.
    if config.is_encoder_decoder and options.first_version > 1:
        raise ValueError(
            f"{options.model} has an encoder and a decoder, but the command trains models that "
            "continue text; load it with shardq.from_pretrained, and use your own trainer"
        )
    check_family(options, config, options.model)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return config, fit_model(options, positions)


def check_installed(options: Options) -> None:
    if options.optimizer == "adamw-8bit" and not find_spec("bitsandbytes"):
        raise ImportError("--optimizer adamw-8bit needs bitsandbytes: pip install bitsandbytes")


def read_tokenizer(options: Options) -> tuple[Any, Options]:
    tokenizer, added = tokenizer_for(options)
    return tokenizer, replace(options, new_tokens=tuple(added))


def revision(model: str) -> str | None:
    """The hub's commit that was read; None for a folder of the user's."""
    return extract_commit_hash(cached_file(model, CONFIG_NAME, local_files_only=True), None)


def fit_device(options: Options, device: torch.device) -> Options:
    """A collective."""
    gpu = device.type == "cuda"
    bf16 = all(_world.gather(gpu and torch.cuda.is_bf16_supported(including_emulation=False)))
    return fit_hardware(options, _world.size(), gpu, bf16)


def read_samples(options: Options, config: Any, tokenizer: Any) -> Data:
    with _world.together():
        check_room(options)
        end_tokens = stop_tokens.end_tokens(options.model, config, tokenizer)
        adapter = adapter_for(options, config)  # A mistyped target should not wait for the data.
    say("note", *adapter.notes)
    data = prepare(options, tokenizer, end_tokens if options.first_version > 1 else ())
    largest = max(data.train.corpus.largest_id, data.held_out.corpus.largest_id)
    if largest >= (adapter.vocab_size or config.get_text_config().vocab_size):
        raise ValueError(
            f"the data holds the token {tokenizer.decode([largest])!r}, for which {options.model} "
            "has no embedding; remove it from the data or the chat template"
        )
    return data


def read_data(options: Options, config: Any, tokenizer: Any) -> Data:
    """`read_samples`, with what there is to say about training on them."""
    data = read_samples(options, config, tokenizer)
    say("data", *data.describe(tokenizer, options.seq_len))
    say("mix", *data.describe_mix(options))
    if options.early_stopping and not len(data.held_out):
        raise ValueError("--early-stopping needs held-out samples; give --eval-data or --eval-size")
    if data.shared:
        say(
            "warning",
            f"the training data also holds {data.shared:,} of the held-out samples, so their "
            "loss will look better than it is",
        )
    if options.dpo_beta and options.lr >= _HIGH_DPO_RATE:
        say(
            "note",
            f"--lr {options.lr:g} is far too high for DPO, which then tends to make both answers "
            "unlikely; 5e-6 to 2e-5 is usual",
        )
    stops = data.train.corpus.stop_tokens
    adds_end_token = options.first_version > 1 and not options.generations
    end_tokens = stop_tokens.end_tokens(options.model, config, tokenizer)
    say("stop", *stop_tokens.describe(stops, end_tokens, tokenizer, adds_end_token))
    return data


def describe_run(options: Options, config: Any, data: Data) -> Record:
    return Record.of(
        options,
        config,
        adapter=options.adapter and _adapter_fingerprint(options.adapter),
        data=data.fingerprint,
        eval_data=data.held_out.corpus.fingerprint if options.eval_data else None,
        steps=count_steps(options, data),
        # Only their names, so that a function can be mended or moved before --resume.
        **({"reward": names_of(options.reward)} if options.reward else {}),
    )


def _adapter_fingerprint(source: str) -> str:
    """Preferences are learned against these values, so a resumed run must find the same ones."""

    def compute() -> str:
        return sha256(Path(stored_folder(source), ADAPTER_SAFE_WEIGHTS_NAME))[:16]

    return _world.gather(
        _world.together_without_timeout(lambda: "" if _world.rank() else compute())
    )[0]


def former_fingerprint(
    options: Options, tokenizer: Any, data: Data, resumed: Record | None
) -> str | None:
    """The stored run's fingerprint, if it differs only because the data is now read better."""
    stored = resumed.settings.get("data") if resumed and resumed.version == 1 else None
    if stored in (None, data.fingerprint) or released_fingerprint(options, tokenizer) != stored:
        return None
    return stored
