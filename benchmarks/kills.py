"""Kill the fine-tuning command in steps, saves, loads and exports, and check what is lost.

    python -m benchmarks.kills

A tiny model is trained once in peace. The same run is then launched under torchrun again and again,
on 1 to 3 ranks, and SIGKILL takes one rank or the whole job. A run that reaches its end is compared
with the first, and another begins. Run it from a checkout: the model comes from the tests.
"""

from __future__ import annotations

import json
import random
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors import SafetensorError
from safetensors.torch import load_file

from benchmarks.report import Report, parser
from shardq.checkpoint import is_complete
from tests.finetune import tiny
from tests.jobs import Job

STEPS, SAVE_EVERY, TOLERANCE = 24, 2, 1e-4
EXPORTS = ("adapter", "best", "merged", "bitsandbytes")
# The kill comes in one of a launch's first so many visits to the phase.
VISITS = {"step": 5, "save": 2, "load": 2, "export": 3}


class Trial:
    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.chance = root, random.Random(seed)
        self.flags = [
            *("--model", tiny.make_model(root / "model"), "--cache-dir", root / "cache"),
            *("--steps", STEPS, "--save-every", SAVE_EVERY, "--eval-every", 12, "--resume"),
            *("--batch-size", 5, "--seq-len", 64, "--lr", 1e-4, "--dtype", "fp32"),
            *("--sample-tokens", 0, "--export", "merged", "bitsandbytes"),
        ]
        # How long each phase was last seen to take, on each number of ranks.
        self.seconds: dict[tuple[str, int], float] = defaultdict(lambda: 0.05)

    def launch(self, out: Path, ranks: int) -> Job:
        logs = self.root / "phases"
        shutil.rmtree(logs, ignore_errors=True)
        logs.mkdir()
        arguments = (*self.flags, "--out", out)
        return Job(
            "benchmarks/kills_rank.py", *arguments, ranks=ranks, env={"PHASE_LOGS": str(logs)}
        )

    def phases(self, rank: int) -> list[str]:
        log = self.root / "phases" / str(rank)
        return log.read_text().split() if log.exists() else []

    def kill(self, job: Job, ranks: int, aim: str) -> str | None:
        """Returns the phase that the kill landed in, or None if the run finished first."""
        victim, visit = self.chance.randrange(ranks), self.chance.randint(1, VISITS[aim])
        seen, since = ["between"], time.monotonic()
        while seen.count(aim) < visit:
            if job.status is not None:
                return None
            time.sleep(0.002)
            if (now := self.phases(victim) or seen) != seen:
                self.seconds[seen[-1], ranks] = time.monotonic() - since
                seen, since = now, time.monotonic()
        with suppress(psutil.NoSuchProcess, IndexError):
            everyone = job.ranks()
            whole_job = self.chance.random() < 0.5
            targets = [*everyone, psutil.Process(job.pid)] if whole_job else [everyone[victim]]
            time.sleep(self.chance.uniform(0, self.seconds[aim, ranks]))
            for process in targets:
                process.kill()
            psutil.wait_procs(everyone, timeout=60)
        job.wait()
        return self.phases(victim)[-1] if job.status else None


def exported_files(out: Path) -> set[Path]:
    return {file for name in EXPORTS for file in (out / name).glob("[!.]*")}


def is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            load_file(file)
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
        return file.stat().st_size > 0
    except (OSError, ValueError, SafetensorError):
        return False


def steps_lost(out: Path, reached: int) -> int:
    whole = [int(p.name.split("-")[1]) for p in out.glob("checkpoints/*") if is_complete(p)]
    return max(reached, *tiny.metrics(out), 0) - max(whole, default=0)


def largest_gap(out: Path, calm: Path) -> float:
    """Between two finished runs: in any loss, or any value of the last and the best adapter."""
    if tiny.metrics(out, "tokens") != tiny.metrics(calm, "tokens"):
        return float("inf")
    gaps = []
    for name in ("loss", "eval_loss"):
        found = tiny.metrics(out, name)
        gaps += [abs(found[step] - loss) for step, loss in tiny.metrics(calm, name).items()]
    for kind in ("adapter", "best"):
        ours, theirs = (load_file(p / kind / "adapter_model.safetensors") for p in (out, calm))
        gaps += [float((ours[key] - value).abs().max()) for key, value in theirs.items()]
    return max(gaps)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--kills", type=int, default=200)
    cli.add_argument("--seed", type=int, default=0)
    args = cli.parse_args()
    report = Report("kills", args.out)
    lost: dict[str, list[int]] = defaultdict(list)
    litter: Counter[str] = Counter()
    harmed: Counter[str] = Counter()
    gaps = []

    with tempfile.TemporaryDirectory() as scratch:
        trial, calm, out = (
            Trial(Path(scratch), args.seed),
            Path(scratch, "calm"),
            Path(scratch, "out"),
        )
        trial.launch(calm, 1).finish()
        kills = reached = 0
        while kills < args.kills or out.exists():
            ranks, published = trial.chance.randint(1, 3), exported_files(out)
            job = trial.launch(out, ranks)
            aim = trial.chance.choice(list(VISITS))
            phase = trial.kill(job, ranks, aim) if kills < args.kills else None
            output = job.finish(success=phase is None)
            # Ranks that outlive a killed one report that their connection to it broke.
            errors = [line for line in output.splitlines() if line.startswith("error:")]
            if "set aside" in output or any("/gloo/" not in line for line in errors):
                report.failures[f"launch after kill {kills}"] = output
            if phase is None:
                gaps.append(largest_gap(out, calm))
                shutil.rmtree(out)
                reached = 0
                continue
            kills += 1
            lost[phase].append(steps_lost(out, reached))
            reached = max(reached, *tiny.metrics(out), 0)
            half_written = [p for p in out.glob("checkpoints/*") if not is_complete(p)]
            litter[phase] += bool(half_written or list(out.rglob(".export-*")))
            if broken := [file for file in published | exported_files(out) if not is_whole(file)]:
                harmed[phase] += 1
                report.failures[f"kill {kills}"] = f"harmed {broken[0].relative_to(out)}"

    for phase, steps in sorted(lost.items()):
        row = {
            "landed in": phase,
            "kills": len(steps),
            "left half-written files": litter[phase],
            "harmed an export": harmed[phase],
            "most steps lost": max(steps),
        }
        report.add("Kills", row)
        if max(steps) > SAVE_EVERY:
            report.failures[phase] = str(row)
    row = {"finished runs": len(gaps), "largest gap": f"{max(gaps):.1e}"}
    report.add("Beside the undisturbed run", row)
    if max(gaps) > TOLERANCE:
        report.failures["comparison"] = str(row)
    report.finish()


if __name__ == "__main__":
    main()
