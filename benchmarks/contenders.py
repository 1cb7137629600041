"""A training step as each library runs it. This module leaves transformers for them to import."""

from __future__ import annotations

import gc
import itertools
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.report import default_device

GIB = 1 << 30
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def cap_memory(gib: float | None) -> None:
    """As on a smaller card."""
    if gib and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.mem_get_info()[1])


@dataclass(frozen=True)
class Load:
    """What one rank does in a step."""

    sequences: int
    length: int
    activations: str
    compute: str | None = None
    samples: int = 1  # In each sequence, of mixed lengths.
    compile: bool | None = None
    padded: bool = False  # Each sequence is one sample, and each step has others, of other lengths.
    trainer: bool = False  # Such samples go to TRL's SFTTrainer, in place of a plain loop.

    def padded_lengths(self) -> Iterator[np.ndarray]:
        """Log-normal, as in chat data: half of a batch is padding, and a third of `length` real."""
        random = np.random.default_rng(0)
        while True:
            lengths = random.lognormal(math.log(0.31 * self.length), 0.55, self.sequences)
            yield lengths.clip(4, self.length).astype(int)

    def sample_lengths(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        places = np.arange(2, self.length - 1, 2)
        cuts = (random.choice(places, self.samples - 1, False) for _ in range(self.sequences))
        return [np.diff([0, *sorted(some), self.length]) for some in cuts]


class Contender:
    model: Any
    probed_lengths = 16384, 24576  # The longest sample is extrapolated from these.

    def prepare(self, load: Load) -> Callable[[], float]:
        """A function that takes one optimizer step and returns its loss."""
        raise NotImplementedError

    def measure(self, load: Load, steps: int, warmup: int = 3) -> dict[str, Any]:
        gpu, began = torch.cuda.is_available(), time.perf_counter()
        step, times = self.prepare(load), []
        if gpu:  # As in a new process: shardq reads the peak to see what is free.
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            step()
            facts: dict[str, Any] = {"first step s": time.perf_counter() - began}
            for _ in range(warmup - 1):
                step()
            if gpu:
                torch.cuda.reset_peak_memory_stats()
            for _ in range(steps):
                began = time.perf_counter()
                facts["loss"] = step()
                times.append(1e3 * (time.perf_counter() - began))
            if not math.isfinite(facts["loss"]):
                raise FloatingPointError(f"the loss is {facts['loss']}")
            middle = statistics.mean if load.padded else statistics.median
            facts |= {"ms": middle(times), "spread ms": max(times) - min(times)}
            trained = (p.numel() for p in self.model.parameters() if p.requires_grad)
            facts["trained, millions"] = sum(trained) / 1e6
            if gpu:
                facts["GiB"] = torch.cuda.max_memory_allocated() / GIB
                facts["reserved GiB"] = torch.cuda.max_memory_reserved() / GIB
            return facts
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    @torch.no_grad()
    def skew_routers(self) -> None:
        """Shrink the later experts' scores, so that the first few take most of the tokens."""
        for name, weight in self.model.named_parameters():
            if name.endswith("mlp.gate.weight"):
                weight /= torch.arange(1, len(weight) + 1, device=weight.device).sqrt()[:, None]

    @torch.no_grad()
    def decode(self, tokens: int = 32) -> float:
        """Milliseconds for one token, with the cache and without the adapter."""
        ids = torch.ones(1, 1, dtype=torch.long, device=default_device())
        self.model.eval().base_model.disable_adapter_layers()
        for _ in range(2):  # cuDNN's attention makes a plan for each length, the first time.
            cache, times = None, []
            for _ in range(tokens):
                began = time.perf_counter()
                output = self.model(input_ids=ids, past_key_values=cache, use_cache=True)
                ids, cache = output.logits.argmax(-1), output.past_key_values
                ids.item()
                times.append(1e3 * (time.perf_counter() - began))
        self.model.base_model.enable_adapter_layers()
        return statistics.median(times)

    def profile(self, load: Load) -> list[tuple[str, float]]:
        """A step's milliseconds on the GPU, by kernel."""
        step = self.prepare(load)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step(), step(), step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
            step()
        torch.cuda.empty_cache()
        kernels = sorted(run.key_averages(), key=lambda kernel: -kernel.device_time_total)
        return [(f"{k.key[:70]} x{k.count}", k.device_time_total / 1e3) for k in kernels]

    def longest(self, gib: float, activations: str) -> dict[str, Any]:
        """The longest sample that trains under a cap: extrapolated, then lowered until it runs."""
        cap_memory(gib)
        short, long = self.probed_lengths
        low, high = (self.measure(Load(1, n, activations), 1, 1)["GiB"] for n in (short, long))
        length = int(long + (long - short) * (0.98 * gib - high) / (high - low))
        while True:
            length = length // 1024 * 1024
            try:
                self.prepare(Load(1, length, activations))()
                return {"tokens": length, "GiB": torch.cuda.max_memory_allocated() / GIB}
            except torch.OutOfMemoryError:
                length = int(0.95 * length)
            gc.collect()
            torch.cuda.empty_cache()


class Loop(Contender):
    """The loop that a user writes: forward with labels, backward, clipping and AdamW."""

    autocast = False
    folder: Path  # With the tokenizer, which a trainer wants.

    def __init__(self, model: Any) -> None:
        self.model = model.train()
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def ready(self) -> dict[str, Any]:
        return {}

    def measure(self, load: Load, steps: int, warmup: int = 3) -> dict[str, Any]:
        if not load.trainer:
            return super().measure(load, steps, warmup)
        from benchmarks import sft

        self.prepare(load)
        self.optimizer.state.clear()
        return sft.measure(self.model, self.folder, load, steps, warmup)

    def prepare(self, load: Load) -> Callable[[], float]:
        device = default_device()
        ids = torch.randint(self.model.config.vocab_size, (load.sequences, load.length))
        inputs = {"input_ids": ids, "labels": ids}
        if load.samples > 1:
            positions = [np.concatenate([*map(np.arange, some)]) for some in load.sample_lengths()]
            inputs["position_ids"] = torch.from_numpy(np.stack(positions))
            inputs["labels"] = ids.masked_fill(inputs["position_ids"] == 0, -100)
        whole = {name: tensor.to(device) for name, tensor in inputs.items()}

        def padded(lengths: np.ndarray) -> dict[str, torch.Tensor]:
            real = torch.arange(lengths.max()) < torch.from_numpy(lengths)[:, None]
            own = ids[:, : real.shape[1]]
            batch = {"input_ids": own * real, "labels": own.where(real, -100)}
            return {k: v.to(device) for k, v in (batch | {"attention_mask": real.long()}).items()}

        batches = map(padded, load.padded_lengths()) if load.padded else itertools.repeat(whole)

        def step() -> float:
            inputs = next(batches)
            self.optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=self.autocast):
                loss = self.model(**inputs, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            return loss.item()

        return step


def wait_for(folder: Path) -> str:
    while not (folder / "config.json").exists():
        time.sleep(0.2)
    return str(folder)


class Shardq(Loop):
    """The README's snippet. With more `ranks` than one, as the first of a simulated world."""

    probed_lengths = 65536, 98304  # In tiles.

    def __init__(
        self, folder: Path, ranks: int = 1, table: str = "nf4", whole_base: bool = False
    ) -> None:
        import shardq
        from benchmarks import models

        if ranks > 1:
            models.simulated_world(ranks, default_device())
        elif "RANK" in os.environ:
            torch.distributed.init_process_group()
        lora, mesh = models.lora_config(), None
        if whole_base:
            shape, names = (torch.distributed.get_world_size(), 1), ("replicate", "shard")
            mesh = init_device_mesh(default_device().type, shape, mesh_dim_names=names)
        model = shardq.from_pretrained(
            wait_for(folder), peft_config=lora, replicate_adapter=True, table=table, mesh=mesh
        )
        if ranks > 1:
            models.keep_gradients_local(model)
        super().__init__(model)
        self.folder = folder

    def prepare(self, load: Load) -> Callable[[], float]:
        import shardq

        settings: Any = {"activations": load.activations, "compute": load.compute}
        shardq.optimize_(self.model, compile=load.compile, **settings)
        return super().prepare(load)


class Unsloth(Loop):
    autocast = True

    def __init__(self, folder: Path, checkpointing: bool | str, length: int = 2048) -> None:
        # It writes patched sources there, which another model's process must not overwrite.
        os.environ["UNSLOTH_COMPILE_LOCATION"] = str(folder.parent / f"unsloth-{os.getpid()}")
        from unsloth import FastLanguageModel, FastModel

        config = json.loads((Path(wait_for(folder)) / "config.json").read_text())
        is_llama = config["model_type"] == "llama"
        loader = FastLanguageModel if is_llama else FastModel
        setting = {"use_gradient_checkpointing": checkpointing, "max_seq_length": length}
        model, _ = loader.from_pretrained(
            str(folder), load_in_4bit=True, dtype=torch.bfloat16, **setting
        )
        # Its usual names reach experts too, but not Phi's joined layers or a delta rule's.
        others = ["qkv_proj", "gate_up_proj"] if config["model_type"] == "phi3" else []
        if "linear_attention" in (config.get("layer_types") or ()):
            others = ["out_proj", *(f"in_proj_{part}" for part in ("qkv", "z", "a", "b"))]
        lora = {"r": 16, "lora_alpha": 32, "target_modules": TARGETS + others}
        super().__init__(loader.get_peft_model(model, **lora, **setting))
        self.folder = folder


class DenseExperts(Loop):
    """Stock transformers and PEFT in bf16, with checkpointing."""

    def __init__(self, folder: Path) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(wait_for(folder), dtype=torch.bfloat16)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        lora = LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS[:4], target_parameters=stacks)
        super().__init__(get_peft_model(model.to(default_device()), lora))


class Liger(Loop):
    """bitsandbytes with all of Liger's kernels. Adapters are in bf16, which spares PEFT's casts."""

    def __init__(self, folder: Path) -> None:
        from liger_kernel.transformers import AutoLigerKernelForCausalLM
        from peft import LoraConfig, get_peft_model
        from transformers import BitsAndBytesConfig

        nf4 = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        model = AutoLigerKernelForCausalLM.from_pretrained(
            wait_for(folder), quantization_config=nf4, dtype=torch.bfloat16, device_map={"": 0}
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS)
        super().__init__(get_peft_model(model, lora, autocast_adapter_dtype=False))

    def prepare(self, load: Load) -> Callable[[], float]:
        self.model.gradient_checkpointing_disable()
        if load.activations != "keep":
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        return super().prepare(load)
