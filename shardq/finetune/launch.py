"""The `shardq` command: the fine-tuning command on one rank for each GPU."""

from __future__ import annotations

import os
import sys

import torch

from shardq import finetune
from shardq.finetune.run import stopping
from shardq.finetune.settings.options import Options
from shardq.finetune.settings.subcommands import parse


def main() -> int:
    arguments = sys.argv[1:]
    typed = parse(arguments)  # A mistyped flag is reported once, not by every rank.
    # A sharded model is all-gathered for every token, so a chat is faster on one GPU.
    gpus = 1 if arguments[:1] == ["chat"] else torch.cuda.device_count() or 1
    # torchrun reads each of its flags from a variable too, which is how a user sets them here.
    ranks = os.environ.get("PET_NPROC_PER_NODE") or str(gpus)
    is_rank = "RANK" in os.environ
    alone = ranks == "1" and not any(name.startswith("PET_") for name in os.environ)
    if is_rank or alone or (isinstance(typed, Options) and (typed.plan or typed.dry_run)):
        return finetune.main(arguments)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    command += ["--signals-to-handle", ",".join(number.name for number in stopping.signals())]
    if os.environ.get("PET_NNODES", "1") == "1":
        command.append("--standalone")
    # In place of this process, so that signals reach torchrun.
    os.execv(sys.executable, [*command, "-m", "shardq.finetune", *arguments])
