"""Does a better base give a better fine-tune? LoRA on a real model, on each base, over seeds.

Every base is decoded to bfloat16, so that only its values differ. Bases, adapters and losses are
kept in --cache, so a stopped run goes on where it was. The text is the Python language reference.
"""

from __future__ import annotations

import copy
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import shardq
from benchmarks import texts
from benchmarks.quality import BASELINE, CALIBRATED, decoded_weights, standard_error
from benchmarks.report import Report, default_device, parser

LOFTQ = f"{CALIBRATED}, LoftQ start"
BASES = ("dense", BASELINE, "shardq", CALIBRATED, LOFTQ)
_SETTINGS = ("samples", "held_out", "length", "calibrate", "steps", "batch_size", "lr", "rank")


class Study:
    def __init__(self, args: Any) -> None:
        self.args, self.device = args, default_device()
        self.dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        self.dense.to(self.device).requires_grad_(False)
        tokenizer, parts = AutoTokenizer.from_pretrained(args.model), texts.reference()
        self.samples = texts.windows(tokenizer, parts["training"], args.samples, args.length)
        self.held_out = texts.windows(tokenizer, parts["held out"], args.held_out, args.length)
        self.calibration = self.samples[:: args.samples // args.calibrate].split(args.batch_size)
        name = "-".join([Path(args.model).name, *(str(getattr(args, s)) for s in _SETTINGS)])
        self.cache = args.cache / name
        self.cache.mkdir(parents=True, exist_ok=True)

    def cached(self, name: str, make: Callable[[], Any]) -> Any:
        file = self.cache / f"{name}.pt"
        if not file.exists():
            torch.save(make(), file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        return torch.load(file, map_location=self.device)

    def base(self, kind: str) -> nn.Module:
        model, kind = copy.deepcopy(self.dense), CALIBRATED if kind == LOFTQ else kind
        if kind != "dense":
            weights = self.cached(kind, lambda: decoded_weights(kind, model, self.calibration))
            model.load_state_dict(weights, strict=False)
        return model

    def adapted(self, model: nn.Module, adapter: dict[str, torch.Tensor] | None = None) -> Any:
        rank = self.args.rank
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, config)
        if adapter is not None:
            set_peft_model_state_dict(model, adapter)
        return model.eval()

    def loss_of(self, model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    def held_out_loss(self, model: nn.Module) -> float:
        return statistics.mean(float(self.loss_of(model, ids[None])) for ids in self.held_out)

    def train(self, kind: str, seed: int) -> dict[str, torch.Tensor]:
        """A seed gives every base the same samples and, LoftQ aside, the same starting values."""
        args = self.args
        torch.manual_seed(seed)
        order = torch.cat([torch.randperm(args.samples) for _ in range(args.steps)])
        model = self.adapted(self.base(kind))
        if kind == LOFTQ:
            start_from_residual_(model.get_base_model(), self.dense)
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=0)
        schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 16, args.steps)
        for batch in order.split(args.batch_size)[: args.steps]:
            self.loss_of(model, self.samples[batch]).backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return get_peft_model_state_dict(model)

    def adapter(self, kind: str, seed: int) -> dict[str, torch.Tensor]:
        return self.cached(f"{kind} adapter {seed}", lambda: self.train(kind, seed))

    def before(self, kind: str) -> float:
        return self.cached(f"{kind} before", lambda: self.held_out_loss(self.base(kind)))

    def after(self, kind: str, seed: int, on: str) -> float:
        """The loss of the adapter that was trained on the base `kind`, on the base `on`."""

        def measure() -> float:
            adapter = self.adapter(kind, seed)
            return self.held_out_loss(self.adapted(self.base(on), adapter))

        return self.cached(f"{kind} adapter {seed} on {on}", measure)

    def merged(self, kind: str, seed: int) -> dict[str, float]:
        """The loss of that adapter once it is merged into its base, and held in 4 bits again."""

        def measure() -> dict[str, float]:
            calibration = self.calibration if kind == CALIBRATED else None
            base = shardq.from_pretrained(
                self.args.model, dtype=torch.bfloat16, calibration=calibration
            )
            model = self.adapted(base, self.adapter(kind, seed))
            with tempfile.TemporaryDirectory() as folder:
                shardq.export(model, f"{folder}/nearest codes", "merged")
                shardq.export(
                    model,
                    f"{folder}/calibrated",
                    "merged-bitsandbytes",
                    calibration=self.calibration,
                )
                return {
                    way: self.held_out_loss(shardq.from_pretrained(f"{folder}/{way}"))
                    for way in ("nearest codes", "calibrated")
                }

        return self.cached(f"{kind} adapter {seed} merged", measure)


@torch.no_grad()
def start_from_residual_(model: nn.Module, dense: nn.Module) -> None:
    """LoftQ's start for a given base: the adapter holds the largest part of what 4 bits lost."""
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            lost = dense.get_submodule(name).weight.float() - layer.base_layer.weight.float()
            lost = lost.T if layer.fan_in_fan_out else lost
            rank = layer.r["default"]
            left, sizes, right = torch.svd_lowrank(lost, 4 * rank, niter=6)
            roots = (sizes[:rank] / layer.scaling["default"]).sqrt()
            layer.lora_A["default"].weight.copy_((right[:, :rank] * roots).T)
            layer.lora_B["default"].weight.copy_(left[:, :rank] * roots)


def compare_bases(study: Study, report: Report) -> None:
    seeds = range(study.args.seeds)
    for kind in study.args.bases:
        row: dict[str, Any] = {"base": kind, "before": study.before(kind)}
        for label, on in (("on its base", kind), ("on the dense base", "dense")):
            losses = [study.after(kind, seed, on) for seed in seeds]
            gaps = [losses[seed] - study.after("dense", seed, "dense") for seed in seeds]
            row[label] = statistics.mean(losses)
            row[f"{label}, less dense"] = statistics.mean(gaps)
            row[f"{label}, standard error of that"] = standard_error(gaps)
        report.add("Held-out loss", row)


def compare_merges(study: Study, report: Report, seed: int = 0) -> None:
    for kind in (kind for kind in study.args.bases if kind in ("shardq", CALIBRATED)):
        before, after = study.before(kind), study.after(kind, seed, kind)
        row: dict[str, Any] = {"base": kind, "before": before, "with the adapter": after}
        for way, loss in study.merged(kind, seed).items():
            row |= {way: loss, f"{way}, share of the gain": (before - loss) / (before - after)}
        report.add("Merged into 4 bits", row)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--bases", nargs="*", default=BASES, choices=BASES)
    cli.add_argument("--cache", type=Path, default=Path("results/cache"))
    cli.add_argument("--lr", type=float, default=5e-4)
    counts = {"seeds": 3, "steps": 64, "batch-size": 2, "length": 256, "rank": 16}
    for name, count in {**counts, "samples": 256, "calibrate": 128, "held-out": 16}.items():
        cli.add_argument(f"--{name}", type=int, default=count)
    args = cli.parse_args()

    report, study = Report("calibration", args.out), Study(args)
    report.notes.append(json.dumps(vars(args), default=str))
    compare_bases(study, report)
    compare_merges(study, report)
    report.finish()


if __name__ == "__main__":
    main()
