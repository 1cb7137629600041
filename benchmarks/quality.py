"""Weight error, perplexity and KL divergence from the dense model, beside bitsandbytes.

Every variant is decoded and run in fp32, so that only the stored weights differ. Calibration sees
one part of the Python language reference, which ships with the interpreter and varies with its
version. The measures are taken on another part of it, and on licences.
"""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import texts
from benchmarks.kernels import BASELINE, codec
from benchmarks.report import Report, default_device, parser, ratio
from shardq import quantize_
from shardq.convert import targets

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", "EleutherAI/pythia-70m")
CALIBRATED = "shardq-calibrated"
VARIANTS = (BASELINE, "shardq", "shardq-no-search", CALIBRATED)


def round_trip(variant: str, module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    quantize, dequantize = codec(variant)
    if variant == BASELINE and type(module).__name__ == "Conv1D":
        # transformers hands bitsandbytes these weights transposed.
        return dequantize(quantize(weight.T.contiguous())).T
    return dequantize(quantize(weight))


@torch.no_grad()
def decoded_weights(
    variant: str, model: nn.Module, calibration: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The values that `variant` gives the weights of `model`, which stays as it is."""
    if variant != CALIBRATED:
        return {name: round_trip(variant, m, getattr(m, key)) for m, key, name in targets(model)}
    packed = quantize_(copy.deepcopy(model), calibration=calibration)
    return {name: packed.get_parameter(name).dequantize() for _, _, name in targets(model)}


def standard_error(samples: list[float]) -> float | None:
    return statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None


def states(model: nn.Module, windows: torch.Tensor) -> list[torch.Tensor]:
    """What the head is given, which is far smaller than what it returns."""
    return [model.base_model(ids[None, :-1], use_cache=False)[0][0] for ids in windows]


def compared(
    model: nn.Module, windows: torch.Tensor, exact: list[torch.Tensor]
) -> tuple[list[float], list[float]]:
    """For each window, the KL divergence and the rise in loss, from the dense model's `states`."""
    head, divergences, rises = model.get_output_embeddings(), [], []
    for ids, ours, theirs in zip(windows, states(model, windows), exact, strict=True):
        ours, theirs = head(ours).log_softmax(-1), head(theirs).log_softmax(-1)
        kl = nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        divergences.append(float(kl))
        rises.append(float(nn.functional.nll_loss(ours - theirs, ids[1:])))
    return divergences, rises


@torch.no_grad()
def measure(
    report: Report,
    name: str,
    variants: Sequence[str],
    calibration: torch.Tensor,
    held_out: dict[str, torch.Tensor],
) -> None:
    device = default_device()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    dense = {key: model.get_parameter(key).clone() for _, _, key in targets(model)}
    energy = sum(float(weight.square().sum()) for weight in dense.values())
    held_out = {k: v.to(device) for k, v in held_out.items()}
    exact = {kind: states(model, windows) for kind, windows in held_out.items()}
    baseline: dict[str, float] = {}
    for variant in dict.fromkeys([BASELINE, *variants]):
        model.load_state_dict(dense, strict=False)
        weights = decoded_weights(variant, model, calibration.split(2))
        error = sum(float((weights[key] - dense[key]).square().sum()) for key in dense)
        model.load_state_dict(weights, strict=False)
        del weights
        row = {"weights": variant, "weight error": math.sqrt(error / energy)}
        for kind, windows in held_out.items():
            divergences, rises = compared(model, windows, exact[kind])
            kl = statistics.mean(divergences)
            row |= {
                f"{kind}: KL": kl,
                f"{kind}: standard error": standard_error(divergences),
                f"{kind}: KL / bitsandbytes": ratio(kl, baseline.setdefault(kind, kl)),
                f"{kind}: perplexity / dense": math.exp(statistics.mean(rises)),
            }
        report.add(name, row)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--models", nargs="+", default=MODELS)
    cli.add_argument("--variants", nargs="+", default=VARIANTS, choices=VARIANTS)
    cli.add_argument("--text", type=Path, help="a text file to use in place of the licences")
    cli.add_argument("--windows", type=int, default=8)
    cli.add_argument("--calibrate", type=int, default=64, help="windows to calibrate on")
    cli.add_argument("--length", type=int, default=512)
    args = cli.parse_args()

    parts = texts.reference()
    other = args.text.read_text() if args.text else texts.licences()
    report = Report("quality", args.out)
    report.notes.append(
        f"Calibrated on {args.calibrate} windows of {args.length} tokens, and measured on "
        f"{args.windows} of the same kind and of {args.text or 'licences'}. NF4, blocks of 64, "
        "double quantization, on the weights that quantize_ converts. KL is in nats a token."
    )
    for name in args.models:
        with report.attempt(name):
            tokenizer = AutoTokenizer.from_pretrained(name)
            calibration = texts.windows(tokenizer, parts["training"], args.calibrate, args.length)
            held_out = {
                kind: texts.windows(tokenizer, text, args.windows, args.length)
                for kind, text in (("same kind", parts["held out"]), ("other kind", other))
            }
            measure(report, name, args.variants, calibration, held_out)
    report.finish()


if __name__ == "__main__":
    main()
