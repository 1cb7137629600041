"""The command from start to finish, and how it fails."""

from __future__ import annotations

import io
import os
import signal
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from shardq import _world
from shardq.checkpoint import CheckpointError
from shardq.finetune import loop
from shardq.finetune.console import printable, say, say_error
from shardq.finetune.report import plan, progress, samples, trackers
from shardq.finetune.rl.rewards import Rewards
from shardq.finetune.rl.rollouts import Rollouts, try_rewards
from shardq.finetune.run import stopping, watch
from shardq.finetune.run.base_record import BaseRecord
from shardq.finetune.run.folder import RunFolder, not_shared
from shardq.finetune.run.outputs import Outputs
from shardq.finetune.run.source import Source, count_steps
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings import repeat
from shardq.finetune.settings.options import Options, check_objective, fit_hardware
from shardq.finetune.settings.record import Record
from shardq.finetune.settings.subcommands import Request
from shardq.finetune.setup import base, calibration, inputs, stop_tokens, teacher
from shardq.finetune.setup.data import choose_generations
from shardq.finetune.setup.model import Model, load_module
from shardq.finetune.setup.remedies import check_host, naming_remedies
from shardq.finetune.subcommands import chat, evaluate, export, trained

_CORRECTED = (
    "the data is the same, but this version of shardq corrects its tokens or loss masks. The run "
    "goes on with those, so the loss may jump, and the order and the held-out samples may change"
)
_UNPACKED = "this model would let packed samples see each other, so each has its own sequence"


def run(typed: Options | Request) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Samples may not fit the locale.
    if not sys.stderr.isatty():
        disable_progress_bar()
    try:
        # Until training starts there is nothing to save, and Ctrl-C should not wait for a thread.
        with stopping.handling(signal.SIG_DFL):
            if isinstance(typed, Request):
                _run_subcommand(typed)
            else:
                _run_flags(typed)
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
        return _fail(str(error))
    finally:
        if dist.is_initialized() and (_world.size() == 1 or sys.exc_info()[0] is None):
            dist.destroy_process_group()


def _run_subcommand(request: Request) -> None:
    device = _world.join(watch.collective_timeout(0))
    subcommand = {"export": export, "chat": chat, "eval": evaluate}[request.name]
    with redirect_stdout(sys.stderr if subcommand is chat else sys.stdout):
        found = trained.find(request, device)
    try:
        subcommand.run(found)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"{str(error).split('. ')[0]}. Pass --cpu-offload, or shard the model over more GPUs: "
            f"torchrun --nproc-per-node N -m shardq.finetune {request.name} ..."
        ) from error


def _run_flags(typed: Options) -> None:
    parent = os.getppid()
    options = repeat.completed(typed, typed.plan or int(os.environ.get("WORLD_SIZE", "1")))
    check_objective(options)
    taken = options.given - typed.given
    if options.plan or options.dry_run:
        if os.environ.get("RANK", "0") == "0":
            _inspect(options)
        return
    device = _world.join(watch.collective_timeout(options.hang_timeout))
    if len(set(_world.gather(bool(taken)))) > 1:
        raise not_shared(options.out)
    if taken:
        say("settings", f"those left out are taken from the run in {options.out}")
    with watch.for_hangs(options.hang_timeout):
        _fine_tune(options, device, parent)


def _fail(message: str) -> int:
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun stops the ranks as soon as one exits, and cannot read a half-written report.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say_error(message)
    if _world.size() > 1:
        os._exit(1)  # An orderly shutdown would wait for ranks that may be inside a collective.
    return 1


def _as_begun(options: Options, resumed: Record | None) -> Options:
    return replace(options, first_version=resumed.first_version) if resumed else options


def _inspect(options: Options) -> None:
    options = _as_begun(options, RunFolder(options.out).resumed(options))
    config, options = inputs.read_config(base.choose(options))
    if options.dry_run:
        options = choose_generations(options)
    elif options.teacher and options.generations is None:  # A plan does not read the data.
        options = replace(options, generations=1)
    if options.plan:
        print(plan.describe(config, fit_hardware(options, options.plan, gpu=True)))
    if options.dry_run:
        tokenizer, options = inputs.read_tokenizer(options)
        teacher.check(options, tokenizer)
        data = inputs.read_data(options, config, tokenizer)
        samples.choose(options, data, tokenizer)
        say("steps", f"{count_steps(options, data)} of {options.step_contents}")
        if options.reward:
            with Rewards(options, data.columns) as rewards:
                say("reward", *try_rewards(rewards, data, tokenizer))
        shown = "prompt" if options.generations else "sample, with [[ ]] around what is learned"
        print(f"\nThe first {shown}:")
        print(printable(data.show(tokenizer)))


def _fine_tune(options: Options, device: torch.device, parent: int) -> None:
    folder = RunFolder(options.out)
    resumed = folder.resumed(options)
    with _world.together():
        trackers.check_installed(options)
        inputs.check_installed(options)
        config, options = inputs.read_config(base.choose(_as_begun(options, resumed)))
        tokenizer, options = inputs.read_tokenizer(options)
        revision = inputs.revision(options.model)
        teacher.check(options, tokenizer)
    options = inputs.fit_device(choose_generations(options), device)
    data = inputs.read_data(options, config, tokenizer)
    with _world.together():
        prompts = samples.choose(options, data, tokenizer)
        if options.generations and not options.prompts:
            prompts = data.first_prompts(options.sample_prompts)
    check_host(options, config, data)
    former = inputs.former_fingerprint(options, tokenizer, data, resumed)
    record = inputs.describe_run(options, config, data)

    with ExitStack() as held:
        held.enter_context(naming_remedies(options, config))
        rewards = held.enter_context(Rewards(options, data.columns)) if options.reward else None
        held.enter_context(
            folder.claim(options, config, record, repeat.file_text(options, revision), former)
        )
        remote = held.enter_context(trackers.remote(folder, options))
        module = load_module(options, config, device)
        calibration.apply_(module, options, data.train, device, resuming=resumed is not None)
        made = BaseRecord.of(options, module, revision)
        model = Model(module, options, device)
        taught_by = teacher.Teacher(options, model) if options.teacher else None
        if options.pack and not model.packs:
            say("note", _UNPACKED)
            data = data.unpacked(options)
        total = count_steps(options, data)
        progress.summarize(model, options, total)
        if taught_by:
            say("teacher", taught_by.describe())
        stops = data.train.corpus.stop_tokens
        generation = stop_tokens.stop_at_(model.module, stops)
        say("warning", *stop_tokens.find_unlearnable(model.module, stops, tokenizer))

        stepper = Stepper(model, options, taught_by)
        source = Source(stepper, data, options)
        if options.generations:
            source = Rollouts(stepper, data, options, tokenizer, rewards, folder.rollouts)

        def generate() -> list[dict[str, str]]:
            return samples.generate(model, tokenizer, prompts, options, stepper.poll)

        start = folder.restore(stepper, total)
        if start:
            say("resumed", f"after step {start}")
            if former:
                say("note", _CORRECTED)
        outputs = Outputs(folder, options, model.module, tokenizer, generation, made, data.train)
        outputs.check_exports()
        outputs.write_config()
        with (
            stopping.deferred(parent) as signals,
            progress.Progress(folder, options, start, total, remote) as log,
        ):
            stepper.poll, stepper.stop_is_near = signals.poll, signals.is_near
            last = loop.train(source, outputs, log, generate, start)
        kinds = outputs.export_all(last)
        say("saved", *(str(options.out / kind) for kind in kinds))
        with folder.writing():
            progress.conclude(folder)
