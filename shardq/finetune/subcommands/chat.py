"""`shardq chat`: replies as they are generated. Only they go to the standard output."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from shardq import _world
from shardq.finetune.console import printable, say
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.stop_tokens import reply_ends
from shardq.finetune.subcommands.trained import Trained

_NEW = "/new"

Message = dict[str, str]


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if _world.rank() == 0:
            print(printable(text), end="\n" * stream_end, flush=True)


def _remark(text: str) -> None:
    with redirect_stdout(sys.stderr):
        say("note", text)


def run(trained: Trained) -> None:
    request, options = trained.request, replace(trained.options, compile=False, pack=False)
    with redirect_stdout(sys.stderr):
        model = Model(trained.load(), options, trained.device)
    torch.manual_seed(request["seed"])  # On every rank, so that they sample alike.
    turns: list[Message] = []
    for text in _typed() if request["prompt"] is None else [request["prompt"]]:
        if text.strip() == _NEW:
            turns = []
            continue
        turns.append({"role": "user", "content": text})
        reply = _reply(trained, model, _prompt(trained, turns))
        turns.append({"role": "assistant", "content": reply})


def _typed() -> Iterator[str]:
    """The lines of rank 0's input that are not blank, on every rank."""

    def read() -> str:
        if _world.rank():
            return ""
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline()

    while line := _world.gather(_world.together_without_timeout(read))[0]:
        if line.strip():
            yield line.rstrip("\r\n")


def _prompt(trained: Trained, turns: list[Message]) -> list[int]:
    """The chat's tokens. The oldest `turns` are removed until a whole reply has room."""
    system, context = trained.request["system"], trained.options.context
    opening = [{"role": "system", "content": system}] if system else []
    room = min(trained.request["max_new_tokens"], context / 2)
    while True:
        try:
            ids = trained.tokenizer.apply_chat_template(
                opening + turns, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            remedy = "; try without --system" * bool(system)
            raise ValueError(f"the chat template refuses this chat ({error}){remedy}") from error
        if len(ids) + room <= context or len(turns) == 1:
            break
        del turns[:2]
        _remark(f"the oldest message and its reply are dropped, to stay within {context} positions")
    if len(ids) >= context:
        raise ValueError(
            f"the message comes to {len(ids)} tokens, and the model has {context} positions for "
            "it and a reply; shorten it"
        )
    return ids


def _reply(trained: Trained, model: Model, prompt: list[int]) -> str:
    tokenizer, temperature = trained.tokenizer, trained.request["temperature"]
    most = int(min(trained.request["max_new_tokens"], trained.options.context - len(prompt)))
    ends = reply_ends(model.module, tokenizer)
    sampling: dict[str, Any] = {} if temperature is None else {"do_sample": temperature > 0}
    if temperature:
        sampling["temperature"] = temperature
    ids = torch.tensor([prompt], device=model.device)
    # Under --cpu-offload the weights are on the host, which generate warns about.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are calling .generate")
        output = model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            eos_token_id=ends,
            pad_token_id=ends[0],
            streamer=_Printer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            num_beams=1,
            synced_gpus=_world.size() > 1,
            disable_compile=True,
            **sampling,
        )
    reply = output[0, len(prompt) :].tolist()
    if reply[-1] not in ends:
        _remark(f"the reply was cut off after {most} tokens")
    return tokenizer.decode(reply, skip_special_tokens=True)
