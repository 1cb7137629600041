"""The command from start to finish, and how it fails."""

from __future__ import annotations

import io
import os
import re
import signal
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from shardq import _world
from shardq.checkpoint import CheckpointError
from shardq.data.tokens import load_tokenizer
from shardq.finetune import ending, loop, plan, report, stopping
from shardq.finetune.data import Data, prepare, released_fingerprint
from shardq.finetune.flags import EXPORTS
from shardq.finetune.folder import RunFolder
from shardq.finetune.model import load_model
from shardq.finetune.options import Options, fit_hardware, fit_model
from shardq.finetune.remedies import naming_remedies
from shardq.finetune.report import say
from shardq.finetune.step import Stepper
from shardq.hf import export

# Terminals act on these, so data must not reach one with them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CORRECTED = (
    "the data is the same, but this version of shardq corrects its tokens or loss masks. The run "
    "goes on with those, so the loss may jump, and the order and the held-out samples may change"
)


def run(options: Options) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Samples may not fit the locale.
    if not sys.stderr.isatty():
        disable_progress_bar()
    try:
        # Until training starts there is nothing to save, and Ctrl-C should not wait for a thread.
        with stopping.handling(signal.SIG_DFL):
            if options.plan or options.dry_run:
                if os.environ.get("RANK", "0") == "0":
                    _inspect(options)
            else:
                _fine_tune(options, _world.join())
        return 0
    except stopping.Stopped as stop:
        return stop.status
    except (
        ValueError,
        OSError,
        ImportError,
        FloatingPointError,
        MemoryError,
        CheckpointError,
    ) as error:
        return _fail(_printable(str(error)))
    finally:
        if dist.is_initialized() and (_world.size() == 1 or sys.exc_info()[0] is None):
            dist.destroy_process_group()


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr, flush=True)
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun ends with a long report of its own; this makes the message its last lines.
        # It stops the ranks as soon as one exits, and cannot read a half-written report.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(RuntimeError):
            record(_raise)(message)
    if _world.size() > 1:
        os._exit(1)  # An orderly shutdown would wait for ranks that may be inside a collective.
    return 1


def _raise(message: str) -> None:
    raise RuntimeError(message) from None


def _read_config(options: Options) -> tuple[Any, Options]:
    config = AutoConfig.from_pretrained(options.model)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return config, fit_model(options, positions)


def _read_data(options: Options, config: Any, tokenizer: Any, folder: RunFolder) -> Data:
    with _world.together():
        end_tokens = ending.end_tokens(options.model, config, tokenizer)
        adds_end_token = folder.adds_end_token(options)
    data = prepare(options, tokenizer, end_tokens if adds_end_token else ())
    largest = max(data.train.corpus.largest_id, data.held_out.corpus.largest_id)
    if largest >= config.get_text_config().vocab_size:
        raise ValueError(
            f"the data holds the token {tokenizer.decode([largest])!r}, for which {options.model} "
            "has no embedding; remove it from the data or the chat template"
        )
    say("data", *map(_printable, data.describe(tokenizer, options.seq_len)))
    say(
        "stop",
        *ending.describe(data.train.corpus.stop_tokens, end_tokens, tokenizer, adds_end_token),
    )
    return data


def _former_fingerprint(
    options: Options, tokenizer: Any, data: Data, folder: RunFolder
) -> str | None:
    """The stored run's fingerprint, if it differs only because the data is now read better."""
    with _world.together():
        stored = folder.released_fingerprint(options)
    stored = _world.gather(stored)[0]
    if stored in (None, data.fingerprint) or released_fingerprint(options, tokenizer) != stored:
        return None
    return stored


def _inspect(options: Options) -> None:
    config, options = _read_config(options)
    if options.plan:
        print(plan.describe(config, fit_hardware(options, options.plan, gpu=True)))
    if options.dry_run:
        tokenizer = load_tokenizer(options.model, options.chat_template)
        data = _read_data(options, config, tokenizer, RunFolder(options.out))
        say("steps", f"{loop.count_steps(options, data)} of {options.batch_size} sequences")
        print("\nThe first sample, with [[ ]] around what is learned:")
        print(_printable(data.show(tokenizer)))


def _fine_tune(options: Options, device: torch.device) -> None:
    with _world.together():
        report.check_tensorboard(options)
        config, options = _read_config(options)
        tokenizer = load_tokenizer(options.model, options.chat_template)
    gpu = device.type == "cuda"
    bf16 = all(_world.gather(gpu and torch.cuda.is_bf16_supported(including_emulation=False)))
    options = fit_hardware(options, _world.size(), gpu, bf16)
    folder = RunFolder(options.out)
    data = _read_data(options, config, tokenizer, folder)
    total = loop.count_steps(options, data)
    former = _former_fingerprint(options, tokenizer, data, folder)

    with naming_remedies(options, config), folder.claim(options, data.fingerprint, total, former):
        model = load_model(options, config, device)
        report.summarize(model, options, total)
        stop_tokens = data.train.corpus.stop_tokens
        generation = ending.stop_at_(model.module, stop_tokens)
        say("warning", *ending.find_unlearnable(model.module, stop_tokens, tokenizer))

        def sample(label: str) -> None:
            if options.sample_tokens:
                prompt = data.prompt()
                count = int(min(options.sample_tokens, options.context - len(prompt)))
                reply = model.generate(prompt, count, tokenizer.eos_token_id)
                say("prompt", repr(tokenizer.decode(prompt, skip_special_tokens=True)[-200:]))
                say(label, repr(tokenizer.decode(reply, skip_special_tokens=True)))

        stepper = Stepper(model, options)
        start, passed_over = folder.restore(stepper)
        say("set aside", *passed_over)
        if start:
            say("resumed", f"after step {start}")
            if former:
                say("note", _CORRECTED)
        else:
            sample("before")
        with stopping.deferred() as stepper.poll:
            loop.train(stepper, data, folder, options, start, total)

        # An export from an earlier launch is renewed too, or it would be older than the adapter.
        present = [kind for kind in EXPORTS if (options.out / kind).exists()]
        kinds: list[Any] = _world.gather(list(dict.fromkeys([*options.export, *present])))[0]
        for kind in kinds:
            export(model.module, options.out / kind, format=kind)
        with _world.together():
            if _world.rank() == 0:
                for kind in kinds:
                    tokenizer.save_pretrained(options.out / kind)
                generation.to_json_file(options.out / "adapter" / "generation_config.json")
            report.conclude(folder)
        say("saved", *(str(options.out / name) for name in (*kinds, "training.png")))
        sample("after")
