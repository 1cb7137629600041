"""The training step beside Unsloth: each library from the same files, through its public API.

    python -m benchmarks.step                              # Llama-3-8B: 16 GB of temporary disk
    python -m benchmarks.step --shape gpt-oss qwen3.5      # families in benchmarks/models.py
    python -m benchmarks.step --sharded llama-4-layers     # also FSDP2 on two ranks of one card
    python -m benchmarks.step --table int4 nvfp4 --rivals  # the servers' tables beside NF4
    python -m benchmarks.step --longest                    # the longest sample that trains in 24 GB
    python -m benchmarks.step --shape tiny --rivals        # a smoke test, on any device

Each set-up has a process of its own. They warm up together, and are timed one at a time.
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
from benchmarks.workers import Ranks, Worker
from shardq.format import SERVED

LOADS = {
    "4096 recomputed": Load(1, 4096, "recompute"),
    "4096 offloaded": Load(1, 4096, "offload"),
    "4096 recomputed, packed": Load(1, 4096, "recompute", samples=4),
    "4096 auto": Load(1, 4096, "auto"),
    "8192 recomputed": Load(4, 2048, "recompute"),
    "8192 offloaded": Load(4, 2048, "offload"),
    "8192 recomputed, INT8": Load(4, 2048, "recompute", "int8"),
    "8192 auto, INT8": Load(4, 2048, "auto", "int8"),
    "2048 recomputed": Load(1, 2048, "recompute"),
    "2048 kept": Load(1, 2048, "keep"),
    "512 kept": Load(1, 512, "keep"),
    "padded recomputed": Load(8, 1024, "recompute", padded=True),
    "padded kept": Load(8, 1024, "keep", padded=True),
    # Last, since the trainer changes the model. Its defaults recompute.
    "SFTTrainer": Load(8, 1024, "recompute", padded=True, trainer=True),
}
# Each rival's maker, its arguments after the model's folder, and the activations that it matches.
RIVALS = {
    "unsloth": ("Unsloth", ["unsloth", 4096], ("recompute",)),  # Its default, which offloads.
    "unsloth-recomputing": ("Unsloth", [True, 4096], ("recompute",)),
    "unsloth-keeping": ("Unsloth", [False, 4096], ("keep",)),
    "liger": ("Liger", [], ("recompute", "keep")),
}
# Padded batches differ, so they take more steps to warm up and to time.
_PADDED_STEPS = 16
# What a 24 GB card has left beside CUDA's own context.
_CARD_GIB = 23.0


def write_random_model(shape: str, folder: Path, weights: bool = True) -> None:
    """The rivals load only from files. The config comes last: they wait for it."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from benchmarks import models

    folder.mkdir(exist_ok=True)
    config = models.config_of(shape)
    config.use_cache = True  # As released. Without it, a rival reads all the text for each token.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tied = set(model.all_tied_weights_keys)
    shapes = {name: t.shape for name, t in model.state_dict().items() if name not in tied}
    files = {name: f"model-{i % 16 + 1:05}-of-00016.safetensors" for i, name in enumerate(shapes)}

    def draw(name: str) -> torch.Tensor:
        values = torch.ones(shapes[name], dtype=torch.bfloat16, device=default_device())
        return (values if "norm" in name or "scalar" in name else values.normal_(std=0.02)).cpu()

    def write(file: str) -> None:
        tensors = {name: draw(name) for name in files if weights and files[name] == file}
        save_file(tensors, folder / file, {"format": "pt"})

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


def _loads(shape: str, args: Any) -> dict[str, Load]:
    """Unless they are named, those of 4096 tokens are for the families and the others for Llama."""
    usual = [name for name in LOADS if name.startswith("4096") != shape.startswith("llama")]
    loads = {name: LOADS[name] for name in LOADS if name in usual and name in (args.loads or usual)}
    loads = loads or {name: LOADS[name] for name in args.loads}
    return {n: replace(x, length=32) for n, x in loads.items()} if "tiny" in shape else loads


def _as_a_rival_runs_it(load: Load) -> Load:
    """Rivals have no INT8, and their loop no packing. Only "keep" is matched by keeping."""
    activations = "keep" if load.activations == "keep" else "recompute"
    return replace(load, activations=activations, compute=None, samples=1)


def _setups(shape: str, folder: Path, args: Any) -> dict[str, tuple[Worker, dict[str, Load]]]:
    """Each one's process and loads. The rivals come first, so that "auto" finds the card free."""
    loads, setups = _loads(shape, args), {}
    plain = {name: load for name, load in loads.items() if load == _as_a_rival_runs_it(load)}
    for name in args.rivals:
        maker, arguments, modes = RIVALS[name]
        if own := {n: load for n, load in plain.items() if load.activations in modes}:
            setups[name] = Worker(f"benchmarks.contenders:{maker}", folder, *arguments), own
    setups["shardq"] = Worker("benchmarks.contenders:Shardq", folder), loads
    for table in args.table:
        setups[f"shardq, {table}"] = Worker("benchmarks.contenders:Shardq", folder, 1, table), loads
    if args.ranks > 1 and shape.startswith("llama"):
        whole = {name: load for name, load in plain.items() if not load.padded}
        worker = Worker("benchmarks.contenders:Shardq", folder, args.ranks)
        setups[f"shardq, one of {args.ranks} simulated ranks"] = worker, whole
    return setups


def _two_ranks(folder: Path, args: Any) -> dict[str, Ranks]:
    """With the base sharded, and whole on each rank, as Unsloth's FSDP2 mode prefers it."""
    setups = {}
    for base, is_whole in (("sharded", False), ("whole", True)):
        if args.rivals:
            variables = {"UNSLOTH_FSDP2": "1", "UNSLOTH_FSDP2_REPLICATE_FROZEN": f"{is_whole:d}"}
            ranks = Ranks("benchmarks.contenders:Unsloth", folder, "unsloth", **variables)
            setups[f"unsloth on 2 ranks, base {base}"] = ranks
        ranks = Ranks("benchmarks.contenders:Shardq", folder, 1, "nf4", is_whole)
        setups[f"shardq on 2 ranks, base {base}"] = ranks
    return setups


def compare_steps(args: Any, folder: Path, report: Report) -> None:
    setups: dict[tuple[str, str], Any] = {}
    for shape in args.shape:
        for library, (worker, loads) in _setups(shape, folder / shape, args).items():
            first = replace(next(iter(loads.values())), trainer=False)
            setups[shape, library] = worker.ask("measure", first, 1, 1), loads
    if shape := args.sharded:
        for library, ranks in _two_ranks(folder / shape, args).items():
            loads = {"SFTTrainer": LOADS["SFTTrainer"]}  # Unsloth shards only under a trainer.
            if library.startswith("shardq"):  # Like Unsloth, auto holds weights until backward.
                loads["SFTTrainer, auto"] = replace(LOADS["SFTTrainer"], activations="auto")
            setups[shape, library] = ranks.ask("ready"), loads
    for shape in dict.fromkeys(shape for shape, _ in setups):
        write_random_model(shape, folder / shape)
    deadline = time.monotonic() + args.timeout
    for shape, library in list(setups):
        setup = setups.pop((shape, library))
        with report.attempt(f"{shape}, {library}"):
            seconds = setup[0].answer(deadline - time.monotonic()).get("first step s")
            report.add(
                "First step, all at once", {"shape": shape, "library": library, "s": seconds}
            )
            setups[shape, library] = setup
    unsloth: dict[Any, float] = {}  # Its fastest set-up for each shape and load.
    nf4: dict[Any, float] = {}
    for (shape, library), (worker, loads) in setups.items():
        for name, load in loads.items():
            with report.attempt(f"{shape}, {library}: {name}"):
                counts = (_PADDED_STEPS, _PADDED_STEPS // 2) if load.padded else (args.steps, 4)
                facts = worker.ask("measure", load, *counts).answer(args.timeout)
                facts.pop("first step s", None)
                key = shape, _as_a_rival_runs_it(load), library.partition(" on ")[2]
                if library.startswith("unsloth"):
                    unsloth[key] = min(unsloth.get(key, facts["ms"]), facts["ms"])
                facts["speed / Unsloth"] = ratio(unsloth.get(key), facts["ms"])
                if library == "shardq":
                    nf4[shape, name] = facts["ms"]
                if library.removeprefix("shardq, ") in args.table:
                    facts["time / NF4"] = ratio(facts["ms"], nf4.get((shape, name)))
                report.add("Steps", {"shape": shape, "library": library, "load": name, **facts})
                if library.startswith("shardq") and name in args.profile:
                    kernels = worker.ask("profile", load).answer(args.timeout)
                    for kernel, ms in [("all", sum(ms for _, ms in kernels)), *kernels][:32]:
                        report.add(
                            f"GPU time: {shape}, {library}, {name}", {"kernel": kernel, "ms": ms}
                        )
        worker.stop()


def compare_lengths(args: Any, folder: Path, report: Report) -> None:
    workers = {"shardq": Worker("benchmarks.contenders:Shardq", folder)}
    if args.rivals:
        workers["Unsloth"] = Worker("benchmarks.contenders:Unsloth", folder, "unsloth", 1 << 17)
    for worker in workers.values():
        worker.ask("longest", _CARD_GIB, "offload")
    write_random_model(args.shape[0], folder)
    for name, worker in workers.items():
        with report.attempt(name):
            report.add("Longest sample", {"library": name, **worker.answer(args.timeout)})


def arguments() -> Any:
    cli = parser(__doc__)
    cli.add_argument("--shape", nargs="*", default=["llama-3-8b"], help="in benchmarks/models.py")
    cli.add_argument("--ranks", type=int, default=8, help="of a simulated world, for Llama")
    cli.add_argument("--sharded", metavar="SHAPE", help="a shape to run on two NCCL ranks too")
    cli.add_argument("--table", nargs="+", choices=SERVED, default=(), help="to time beside NF4")
    cli.add_argument("--loads", nargs="+", choices=LOADS)
    cli.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS)[:3])
    cli.add_argument("--steps", type=int, default=5, help="timed steps")
    cli.add_argument("--timeout", type=float, default=600, help="seconds")
    cli.add_argument("--profile", nargs="+", choices=LOADS, default=(), help="GPU time by kernel")
    cli.add_argument("--longest", action="store_true")
    return cli.parse_args()


def main() -> None:
    args = arguments()
    report = Report("longest" if args.longest else "step", args.out)
    with tempfile.TemporaryDirectory() as folder:
        if args.longest:
            compare_lengths(args, Path(folder), report)
        else:
            compare_steps(args, Path(folder), report)
    report.finish()


if __name__ == "__main__":
    main()
