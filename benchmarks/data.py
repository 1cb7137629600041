"""Preparing data: speed beside TRL's SFTTrainer, growth with a chat's length, and peak memory.

    python -m benchmarks.data [--chats 100000] [--rounds 3] [--only speed growth memory]

Both sides start from the same .jsonl file with an empty cache, and end with sequences that have
loss on the answers alone. TRL runs in one process and in one for each core; ratios are against
the faster. Each measurement runs in a new process, and is timed from after its imports.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from shardq.data import workers

SEQ_LEN = 2048
Job = Callable[[], int]  # Returns the number of tokens with loss.


def write_chats(path: Path, model: str, count: int, exchanges: tuple[int, int]) -> None:
    """Questions of 10 to 40 words and answers of 30 to 150.

    How often words repeat decides a tokenizer's speed. These follow Zipf's law, as those of prose
    do, over a million kinds: the vocabulary's words, then those with punctuation, then compounds.
    """
    from transformers import AutoTokenizer

    shuffler = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.batch_decode([[id_] for id_ in range(tokenizer.vocab_size)])
    plain = [token[1:] for token in tokens if token[:1] == " " and token[1:].isalpha()]
    words = plain + [word + sign for word in plain for sign in ".,?"]
    words += ["".join(shuffler.choices(plain, k=2)) for _ in range(1_000_000 - len(words))]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def message(role: str, least: int, most: int) -> dict[str, str]:
        chosen = shuffler.choices(words, cum_weights=weights, k=shuffler.randint(least, most))
        return {"role": role, "content": " ".join(chosen)}

    with path.open("w") as file:
        for _ in range(count):
            turns = range(shuffler.randint(*exchanges))
            chat = [
                m for _ in turns for m in (message("user", 10, 40), message("assistant", 30, 150))
            ]
            file.write(json.dumps({"messages": chat}) + "\n")


def ours(model: str, path: Path, scratch: Path, seq_len: int = SEQ_LEN) -> Job:
    from shardq.data import batches, corpus
    from shardq.data.tokenize.tokens import Encoder, load_tokenizer

    tokenizer = load_tokenizer(model)

    def job() -> int:
        encoder = Encoder(tokenizer, [tokenizer.eos_token_id])
        samples = corpus.tokenize([str(path)], encoder, seq_len, scratch)
        batches.arrange(samples, range(len(samples)), seq_len, pack=True, seed=0)
        return int(samples.samples["targets"].sum())

    return job


def trl(processes: int | None, model: str, path: Path, scratch: Path) -> Job:
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    stand_in = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    )
    settings = SFTConfig(
        str(scratch),
        assistant_only_loss=True,
        packing=True,
        max_length=SEQ_LEN,
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )

    def job() -> int:
        chats = datasets.Dataset.from_json(str(path), cache_dir=str(scratch))
        trainer = SFTTrainer(stand_in, settings, train_dataset=chats, processing_class=tokenizer)
        labels = pyarrow.compute.list_flatten(trainer.train_dataset.data["labels"])
        return pyarrow.compute.sum(pyarrow.compute.not_equal(labels, -100)).as_py()

    return job


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # With those of the workers, once they have ended.


def _measure(set_up: Callable[[Path], Job]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        job = set_up(Path(scratch))
        resident = psutil.Process().memory_info().rss
        wall, cpu = time.perf_counter(), _cpu_seconds()
        targets = job()
        wall, cpu = time.perf_counter() - wall, _cpu_seconds() - cpu
    # Of the largest process. This one's own ru_maxrss starts at that of its parent.
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024
    return {"wall s": wall, "CPU s": cpu, "peak MiB": (peak - resident) / 2**20, "targets": targets}


def measure(set_up: Callable[[Path], Job]) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, set_up).result()


def speed(results: report.Report, model: str, path: Path, chats: int, rounds: int) -> None:
    write_chats(path, model, chats, (1, 3))
    cores = workers.count_workers()
    contenders = {
        "shardq": partial(ours, model, path),
        "TRL, 1 process": partial(trl, None, model, path),
        f"TRL, {cores} processes": partial(trl, cores, model, path),
    }
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, set_up in contenders.items():
            runs[name].append(measure(set_up))
    medians = {
        name: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for name, found in runs.items()
    }
    peers = [row for name, row in medians.items() if name != "shardq"]
    for name, row in medians.items():
        ratios = {
            f"speed-up, {key[:-2]}": min(peer[key] for peer in peers) / row[key]
            for key in ("wall s", "CPU s")
        }
        results.add(f"{chats:,} chats on {cores} cores", {"": name, **row, **ratios})


def growth(results: report.Report, model: str, path: Path) -> None:
    for exchanges in (50, 100, 200, 400):
        write_chats(path, model, 20, (exchanges, exchanges))
        row = measure(partial(ours, model, path, seq_len=1 << 20))
        results.add("Twenty long chats, none truncated", {"exchanges": exchanges, **row})


def memory(results: report.Report, model: str, path: Path) -> None:
    shuffler = random.Random(0)
    text = "".join(chr(shuffler.randrange(0x4E00, 0x9FA0)) for _ in range(3_900_000))
    for kind, record in (("text", {"text": text}), ("chat", {"prompt": "?", "completion": text})):
        path.write_text(json.dumps(record, ensure_ascii=False) + "\n", encoding="utf-8")
        row = measure(partial(ours, model, path))
        results.add("One record of 3.9M CJK characters", {"record": kind, **row})


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=("speed", "growth", "memory"))
    options = parser.parse_args()
    results = report.Report("data", options.out)
    parts = {
        "speed": partial(speed, chats=options.chats, rounds=options.rounds),
        "growth": growth,
        "memory": memory,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or parts:
            with results.attempt(name):
                parts[name](results, options.model, Path(folder, "data.jsonl"))
    results.finish()


if __name__ == "__main__":
    main()
