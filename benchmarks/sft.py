"""A step of TRL's SFTTrainer at its defaults, on samples that are already tokenized."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.contenders import GIB, Load


class _Clock(TrainerCallback):
    def __init__(self, warmup: int) -> None:
        self.warmup, self.ends, self.sent = warmup, [], []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            if len(self.ends) < self.warmup:
                torch.cuda.reset_peak_memory_stats()
        self.ends.append(time.perf_counter())
        if torch.distributed.is_initialized():  # Ranks that share a card talk over loopback.
            self.sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def measure(model: Any, folder: Path, load: Load, steps: int, warmup: int) -> dict[str, Any]:
    lengths = np.concatenate([*itertools.islice(load.padded_lengths(), 2 * (warmup + steps))])
    random, words = np.random.default_rng(0), model.config.vocab_size
    data = Dataset.from_dict({"input_ids": [random.integers(4, words, n) for n in lengths]})
    clock, gpu = _Clock(warmup), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as out:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        settings = SFTConfig(out, max_steps=warmup + steps, use_cpu=not gpu, **quiet)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = SFTTrainer(
            model, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[clock]
        )
        loss = trainer.train().training_loss
    times = 1e3 * np.diff(clock.ends[warmup - 1 :])
    facts = {"loss": loss, "ms": statistics.mean(times), "spread ms": float(np.ptp(times))}
    if clock.sent:
        facts["MiB sent by all ranks"] = np.diff(clock.sent[warmup - 1 :]).mean() / 2**20
    if gpu:
        facts["GiB"] = torch.cuda.max_memory_allocated() / GIB
        facts["reserved GiB"] = torch.cuda.max_memory_reserved() / GIB
    return facts
