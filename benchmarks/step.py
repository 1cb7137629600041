"""The training step beside Unsloth, and Liger with bitsandbytes.

    python -m benchmarks.step             # needs a GPU of 80 GB, and 16 GB of temporary disk
    python -m benchmarks.step --longest   # the longest sample that trains in 24 GB
    python -m benchmarks.step --shape tiny --no-rivals   # a smoke test, on any device

Each library has a process of its own. They warm up together, and are timed one at a time.
"""

from __future__ import annotations

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Load
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.workers import Worker

LOADS = {
    "8192 recomputed": Load(4, 2048, "recompute"),
    "2048 recomputed": Load(1, 2048, "recompute"),
    "2048 kept": Load(1, 2048, "keep"),
    "2048 auto": Load(1, 2048, "auto"),
    "8192 offloaded": Load(4, 2048, "offload"),
    "8192 recomputed, INT8": Load(4, 2048, "recompute", "int8"),
    "8192 auto": Load(4, 2048, "auto"),
    "8192 auto, INT8": Load(4, 2048, "auto", "int8"),
}
_RECOMPUTED = ("8192 recomputed", "2048 recomputed")
# Each rival's maker, its arguments after the model's folder, and its loads.
RIVALS = {
    "Unsloth, checkpointing": ("Unsloth", [True], _RECOMPUTED),
    "Unsloth, its own checkpointing": ("Unsloth", ["unsloth"], _RECOMPUTED),
    "Unsloth, no checkpointing": ("Unsloth", [False], ("2048 kept",)),
    "Liger with bitsandbytes": ("Liger", [], (*_RECOMPUTED, "2048 kept")),
}
# Unsloth has no "auto", and is fastest on a small batch when it keeps activations.
_RIVAL_LOAD = {"2048 auto": "2048 kept"}
# What a 24 GB card has left beside CUDA's own context.
_CARD_GIB = 23.0


def write_random_model(shape: str, folder: Path) -> None:
    """The rivals load only from files. The config comes last: they wait for it."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from benchmarks import models

    config = models.config_of(shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    files = {name: f"model-{i % 16 + 1:05}-of-00016.safetensors" for i, name in enumerate(shapes)}

    def draw(name: str) -> torch.Tensor:
        values = torch.ones(shapes[name], dtype=torch.bfloat16, device=default_device())
        return (values if "norm" in name else values.normal_(std=0.02)).cpu()

    def write(file: str) -> None:
        save_file({n: draw(n) for n in files if files[n] == file}, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, set(files.values())))
    torch.cuda.empty_cache()
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    words = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    core = Tokenizer(WordLevel({word: i for i, word in enumerate(words.values())}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=core, **words).save_pretrained(folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def _load(name: str, args: Any) -> Load:
    return replace(LOADS[name], length=32) if args.shape == "tiny" else LOADS[name]


def _start(args: Any, folder: Path, report: Report) -> dict[str, Worker]:
    """The workers that got through a first step."""
    ours = {"command": "Command", "optimize_": "Optimized"}
    workers = {
        name: Worker(f"benchmarks.simulated:{maker}", args.shape, args.ranks).ask(
            "measure", _load("8192 recomputed", args), 1, 1
        )
        for name, maker in ours.items()
    }
    for name, (maker, arguments, loads) in RIVALS.items() if args.rivals else ():
        workers[name] = Worker(f"benchmarks.contenders:{maker}", folder, *arguments)
        workers[name].ask("measure", _load(loads[0], args), 1, 1)
    if args.rivals:
        write_random_model(args.shape, folder)
    deadline, ready = time.monotonic() + args.timeout, {}
    for name, worker in workers.items():
        with report.attempt(name):
            seconds = worker.answer(deadline - time.monotonic())["first step s"]
            report.add("Start-up, all at once", {"library": name, "first step s": seconds})
            ready[name] = worker
    return ready


def compare_steps(args: Any, workers: dict[str, Worker], report: Report) -> None:
    unsloth: dict[str, float] = {}  # Its fastest set-up for each load.

    def time_one(library: str, name: str, load: Load) -> None:
        with report.attempt(f"{library}: {name}, {load.samples}"):
            facts = workers[library].ask("measure", load, args.steps).answer(args.timeout)
            if library.startswith("Unsloth"):
                unsloth[name] = min(unsloth.get(name, facts["ms"]), facts["ms"])
            row = {"library": library, "load": name, "samples a sequence": load.samples}
            row |= {
                key: facts.get(key) for key in ("ms", "spread ms", "GiB", "reserved GiB", "loss")
            }
            row["tokens/s"] = 1e3 * load.sequences * load.length / facts["ms"]
            baseline = unsloth.get(_RIVAL_LOAD.get(name, name), unsloth.get("8192 recomputed"))
            speed = None if library in RIVALS else ratio(baseline, facts["ms"])
            report.add("Steps", row | {"speed / Unsloth": speed})

    for library in [name for name in RIVALS if name in workers]:
        for name in RIVALS[library][2]:
            time_one(library, name, _load(name, args))
        workers.pop(library).stop()  # "auto" should find the card free.
    for name in args.loads:
        load = _load(name, args)
        for library in workers:
            for samples in (1,) if name.endswith(("offloaded", "auto")) else (1, 4):
                time_one(library, name, replace(load, samples=samples))
        if args.profile:
            kernels = workers["optimize_"].ask("profile", load).answer(args.timeout)
            for kernel, ms in [("all", sum(ms for _, ms in kernels)), *kernels][:24]:
                report.add(f"GPU time, {name}", {"kernel": kernel, "ms": ms})


def compare_lengths(args: Any, folder: Path, report: Report) -> None:
    workers = {"shardq": Worker("benchmarks.simulated:Optimized", args.shape, 1)}
    if args.rivals:
        workers["Unsloth"] = Worker("benchmarks.contenders:Unsloth", folder, "unsloth", 1 << 17)
    for worker in workers.values():
        worker.ask("longest", _CARD_GIB, "offload")
    if args.rivals:
        write_random_model(args.shape, folder)
    for name, worker in workers.items():
        with report.attempt(name):
            report.add("Longest sample", {"library": name, **worker.answer(args.timeout)})


def arguments() -> Any:
    cli = parser(__doc__)
    cli.add_argument("--shape", default="llama-3-8b", help="a name in benchmarks/models.py")
    cli.add_argument("--ranks", type=int, default=8, help="of shardq's simulated world")
    cli.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    cli.add_argument("--steps", type=int, default=5, help="timed steps")
    cli.add_argument("--timeout", type=float, default=600, help="seconds")
    cli.add_argument("--no-rivals", dest="rivals", action="store_false")
    cli.add_argument("--profile", action="store_true", help="also list GPU time by kernel")
    cli.add_argument("--longest", action="store_true")
    return cli.parse_args()


def main() -> None:
    args = arguments()
    report = Report("longest" if args.longest else "step", args.out)
    with tempfile.TemporaryDirectory() as folder:
        if args.longest:
            compare_lengths(args, Path(folder), report)
        else:
            compare_steps(args, _start(args, Path(folder), report), report)
    report.finish()


if __name__ == "__main__":
    main()
