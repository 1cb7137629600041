"""The frozen model that --teacher names, sharded as the student is."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from shardq.checkpoint import fingerprint
from shardq.data.batches import MicroBatch
from shardq.data.tokenize.tokens import load_tokenizer
from shardq.finetune.console import say
from shardq.finetune.settings.options import Options
from shardq.finetune.setup import base
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.parallelism import check_family, sharding_options, teacher_options
from shardq.hf import from_pretrained, tree
from shardq.hf.formats.schemes import saved_format
from shardq.hf.load import classes
from shardq.nn.loss import Logits
from shardq.parallel import shards


def read_config(options: Options) -> Any:
    files = Path(str(options.teacher))
    if (files / ADAPTER_CONFIG_NAME).is_file() and not (files / CONFIG_NAME).is_file():
        raise ValueError(
            f"--teacher {options.teacher} is an adapter; make a model of it with "
            f"shardq export {options.teacher} --format merged"
        )
    with base.blaming_path(options, "teacher"):
        config = classes.read_config(str(options.teacher))
    saved_format(config)  # Refuses a format that cannot be read.
    if config.is_encoder_decoder:
        raise ValueError(
            f"--teacher {options.teacher} has an encoder; name one that continues text"
        )
    check_family(options, config, str(options.teacher))
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < positions < options.seq_len:
        raise ValueError(
            f"--teacher {options.teacher} has {positions} positions, and a sequence up to "
            f"{options.seq_len} tokens; pass --seq-len {positions}"
        )
    return config


def check(options: Options, tokenizer: Any) -> None:
    """Refuse a teacher whose logits would stand for other tokens than the student's."""
    if not options.teacher:
        return
    read_config(options)
    ours, theirs = tokenizer.get_vocab(), load_tokenizer(options.teacher).get_vocab()
    if ours != theirs:
        token = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])[0]
        raise ValueError(
            f"--teacher {options.teacher} has another tokenizer than {options.model}: the id of "
            f"{token!r} is {theirs.get(token)} there and {ours.get(token)} here. Choose a teacher "
            "of the same family, or train on its answers as plain data"
        )


def _is_own(options: Options) -> bool:
    return os.path.realpath(str(options.teacher)) == os.path.realpath(options.model)


def bits(options: Options) -> int:
    return int(options.teacher_bits or (16 if _is_own(options) else 4))


class Teacher:
    def __init__(self, options: Options, student: Model) -> None:
        """Load it. The student then packs only if both can. A collective."""
        config, device = read_config(options), student.device
        keywords = teacher_options(options, config, bits(options))
        keywords |= sharding_options(options, config, device)
        if _is_own(options):
            keywords["revision"] = options.revision
            if getattr(config, "quantization_config", None):
                say(
                    "warning",
                    f"--teacher {options.teacher} is itself quantized, so it knows little or "
                    "nothing that the student does not; name the 16-bit original",
                )
        module = from_pretrained(str(options.teacher), device=device, **keywords)
        module.requires_grad_(False)
        # Without the names, which transformers changes between releases.
        found = fingerprint.take(tree.base_state(module)).values()
        digests = sorted(each["digest"] for each in found)
        self.fingerprint = hashlib.sha256(repr(digests).encode()).hexdigest()[:16]
        self._is_sharded = shards.reshard(module)
        self._largest_id = config.get_text_config().vocab_size - 1
        plain = replace(options, activations="keep", compile=False, compute=None)
        self.model = Model(module, plain, device)
        student.packs &= self.model.packs
        self._options = options

    def describe(self) -> str:
        options = self._options
        held = "4 bits" if bits(options) == 4 else options.dtype
        scored = "the student's replies" if options.generations else "the data's answers"
        return f"{options.teacher} in {held}, on {scored}; fast path: {self.model.fast_path}"

    @torch.no_grad()
    def logits(self, batch: MicroBatch) -> Logits:
        """At the batch's targets, still as the arguments of the head."""
        found = []

        def keep(logits: Logits, targets: Tensor) -> Tensor:
            head = logits.dense()
            if self._is_sharded and head.weight is not None:  # FSDP2 frees what it has gathered.
                bias = None if head.bias is None else head.bias.clone()
                head = replace(head, weight=head.weight.clone(), bias=bias)
            found.append(head)
            return torch.zeros(len(targets), device=targets.device)

        # A student with a longer head may sample a row of its padding, which is no token.
        ids, labels = (t.clamp(max=self._largest_id) for t in (batch.input_ids, batch.labels))
        self.model.per_token(replace(batch, input_ids=ids, labels=labels), keep)
        return found[0]
