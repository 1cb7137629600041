"""Load time and peak memory: shardq beside transformers with bitsandbytes.

    python -m benchmarks.load                # Llama 3 8B's shapes; needs a GPU and 17 GB of disk
    python -m benchmarks.load --model tiny   # checks the script anywhere
    python -m benchmarks.load --cases calibrated:1   # calibrating on 128 x 2048 random tokens

Each case is a process of its own that reads the same random bf16 checkpoint, warm in the page
cache. The clock starts once the imports are done and the device is up. Cases with more than one
rank are rank 0 of a `fake` process group: its reads and memory are real, and it runs alone.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM
from transformers.utils import logging

import shardq
from benchmarks.models import SHAPES, llama_config, simulated_world
from benchmarks.report import Report, default_device, parser
from shardq.hf.formats import files
from shardq.parallel import shards

CASES = ["shardq:1", "bitsandbytes:1", "NF4Config:1", "shardq:2", "shardq:8"]
GIB = 2**30


def write_checkpoint(folder: Path, shape: str) -> int:
    config = llama_config(shape, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    # Every tensor is a prefix of the same numbers, which are slow to draw.
    largest = max(map(math.prod, shapes.values()))
    noise = (0.02 * torch.randn(1 << 22)).bfloat16().repeat(-(-largest // (1 << 22)))
    places = {name: f"part-{i}.safetensors" for i, name in enumerate(shapes)}

    def write(name: str) -> None:
        tensor = noise[: math.prod(shapes[name])].view(shapes[name])
        save_file({name: tensor}, folder / places[name], {"format": "pt"})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shapes))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 2 * sum(map(math.prod, shapes.values()))


def load(loader: str, folder: Path, device: torch.device) -> torch.nn.Module:
    if loader == "shardq":
        return shardq.from_pretrained(folder, device=device)
    if loader == "calibrated":
        words = AutoConfig.from_pretrained(folder).vocab_size
        batches = torch.randint(words, (128, 2048)).split(1)
        return shardq.from_pretrained(folder, device=device, calibration=batches)
    config = shardq.NF4Config()
    if loader == "bitsandbytes":
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": device}
    )


def measure(case: str, folder: Path) -> dict:
    loader, ranks = case.split(":")
    logging.disable_progress_bar()
    cuda = torch.cuda.is_available()
    device = default_device()
    if loader == "bitsandbytes":
        import bitsandbytes  # noqa: F401
    read, read_into = [], files.Span.read_into
    files.Span.read_into = lambda span, out: read.append(span.length) or read_into(span, out)

    # The imports above overlap between cases; everything from here on runs alone.
    print("ready", flush=True)
    sys.stdin.readline()
    torch.ones(1, device=device).item()
    if int(ranks) > 1:
        simulated_world(int(ranks), device)
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = load(loader, folder, device)
    if cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    done.set()
    resident.append(process.memory_info().rss)
    parts = [shards.local(parameter) for parameter in model.parameters()]
    return {
        "seconds": seconds,
        "weights GiB": sum(getattr(part, "packed", part).nbytes for part in parts) / GIB,
        "GPU peak GiB": torch.cuda.max_memory_allocated() / GIB if cuda else None,
        "host growth GiB": (max(resident) - resident[0]) / GIB,
        "read GiB": sum(read) / GIB if loader == "shardq" else None,
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=SHAPES, default="llama-3-8b")
    arguments.add_argument("--cases", nargs="+", default=CASES, metavar="LOADER:RANKS")
    arguments.add_argument("--dir", help="where to put the checkpoint; default: a temporary folder")
    arguments.add_argument("--child", help=argparse.SUPPRESS)
    args = arguments.parse_args()
    if args.child:
        print(json.dumps(measure(args.child, Path(args.dir))), flush=True)
        return

    report = Report("load", args.out)
    cases = [(case, case.split(":")[0]) for case in args.cases]
    if torch.cuda.is_available():
        # The first load on a machine also compiles the quantizing kernel, so it is shown apart.
        cases.insert(0, ("shardq:1", "shardq, first run"))
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        command = [sys.executable, "-m", "benchmarks.load", "--dir", folder, "--child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children = [subprocess.Popen([*command, case], **pipes) for case, _ in cases]
        try:
            total = write_checkpoint(Path(folder), args.model)
            report.notes.append(
                f"{total / GIB:.2f} GiB of bf16 in the page cache. Host growth is the rise in "
                "resident memory, mapped files included. More than one rank is simulated."
            )
            for child in children:
                while child.stdout.readline() not in ("ready\n", ""):
                    pass
            for (case, label), child in zip(cases, children, strict=True):
                with report.attempt(case):
                    output, _ = child.communicate("go\n")
                    if child.returncode:
                        raise RuntimeError(f"exit status {child.returncode}")
                    row = {"loader": label, "ranks": int(case.split(":")[1])}
                    report.add(args.model, row | json.loads(output.splitlines()[-1]))
        finally:
            for child in children:
                child.kill()
    report.finish()


if __name__ == "__main__":
    main()
