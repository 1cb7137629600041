"""What `compute="int8"` costs in accuracy, on real models, and how fast its product is.

    python -m benchmarks.int8 fidelity    # outputs and gradients, in float32
    python -m benchmarks.int8 finetune    # held-out loss after training; slow without a GPU
    python -m benchmarks.int8 product     # this card's kernel, those of older cards, and bf16

The text is the Python language reference that ships with the interpreter.
"""

from __future__ import annotations

import statistics
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardq
from benchmarks.models import lora_config
from benchmarks.report import Report, default_device, parser, ratio
from benchmarks.timing import device_times, median, turns
from shardq.kernels.step import reference

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
# Tokens, outputs, inputs and the adapter's rank: a cube, and Llama-3-8B's two MLP products.
PRODUCTS = ((4096, 4096, 4096, 0), (4096, 28672, 4096, 32), (4096, 4096, 14336, 16))


def windows_of(name: str, length: int) -> torch.Tensor:
    """The text in shuffled pieces. The reference repeats some topics inside others."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    ids = AutoTokenizer.from_pretrained(name)("\n\n".join(paragraphs), verbose=False).input_ids
    pieces = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return pieces[order].to(default_device())


def load(name: str, dtype: torch.dtype, seed: int = 0) -> Any:
    options = {"dtype": dtype, "seed": seed, "replicate_adapter": True}
    return shardq.from_pretrained(name, peft_config=lora_config(), **options).train()


def fidelity(report: Report, name: str, count: int) -> None:
    windows, model = windows_of(name, 512)[:count, None], load(name, torch.float32)
    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(default_device())

    def predict(model: Any, window: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return model(window, use_cache=False).logits[0].log_softmax(-1)

    def divergence(truth: torch.Tensor, other: torch.Tensor) -> float:
        return float(F.kl_div(other, truth, reduction="batchmean", log_target=True))

    def gradient(window: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        model(window, labels=window).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).double()

    def both_ways(measure: Any, window: torch.Tensor) -> list[torch.Tensor]:
        settings: Any = ({"compute": compute, "compile": False} for compute in (None, "int8"))
        return [measure(shardq.optimize_(model, activations="keep", **s), window) for s in settings]

    figures: dict[str, list[float]] = {"NF4's KL": [], "added KL": [], "KL from NF4": []}
    for window in windows:
        truth, (exact, rounded) = predict(dense, window), both_ways(predict, window)
        figures["NF4's KL"].append(divergence(truth, exact))
        figures["added KL"].append(divergence(truth, rounded) - divergence(truth, exact))
        figures["KL from NF4"].append(divergence(exact, rounded))
    for parameter_name, parameter in model.named_parameters():
        if "lora_B" in parameter_name:  # As after some training; at zero, A has no gradient.
            parameter.data.normal_(std=0.002)
    cosines = [
        float(F.cosine_similarity(*both_ways(lambda _, window: gradient(window), window), dim=0))
        for window in windows
    ]
    row = {key: statistics.fmean(values) for key, values in figures.items()}
    row |= {"gradient cosine": statistics.fmean(cosines), "lowest cosine": min(cosines)}
    report.add("Fidelity", {"model": name, **row})


def finetune(name: str, compute: Any, seed: int, steps: int) -> tuple[float, float]:
    """The held-out loss before and after, scored in float32 with exact products."""
    windows = windows_of(name, 256)
    held_out, training = windows[:48], windows[48:]
    model = load(name, torch.bfloat16 if windows.is_cuda else torch.float32, seed)
    scorer = load(name, torch.float32).eval()

    @torch.no_grad()
    def score() -> float:
        trained = {key: value for key, value in model.state_dict().items() if "lora_" in key}
        scorer.load_state_dict(trained, strict=False)
        return statistics.fmean(scorer(x, labels=x).loss.item() for x in held_out.split(8))

    before = score()
    shardq.optimize_(model, activations="keep", compute=compute)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-4, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
    for step in range(steps):
        batch = training[order[torch.arange(2 * step, 2 * step + 2) % len(order)]]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return before, score()


def product(report: Report, tokens: int, outputs: int, inputs: int, rank: int) -> None:
    """Older cards' kernels are compiled for this one, so their times here are only a guide."""
    from shardq.kernels.triton.step.int8_product import int8_product, tile_for
    from shardq.kernels.triton.tiles import card_with

    draw = partial(torch.randn, device=default_device(), dtype=torch.bfloat16)
    left, right, out = draw(tokens, inputs), draw(outputs, inputs), draw(tokens, outputs)
    thin = (draw(tokens, rank), draw(outputs, rank)) if rank else None
    operands = (*reference.round_to_int8(left), *reference.round_to_int8(right), thin)
    reference.int8_product(*operands, expected := torch.empty_like(out))
    calls = {"bf16, with no adapter": partial(torch.mm, left, right.T, out=out)}
    calls["INT8"] = partial(int8_product, *operands, out)
    for name, shared_kib in (("sm_80", 163), ("sm_86 and sm_89", 99)):
        tile = tile_for(card_with(108, 8, shared_kib << 10))
        calls[f"INT8 as on {name}"] = partial(int8_product, *operands, out, tile)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in turns(calls, 3):
        with report.attempt(f"{name}, {tokens} x {outputs} x {inputs}"):
            out.zero_()
            times[name] += device_times([call])
            if name.startswith("INT8"):
                torch.testing.assert_close(out, expected, rtol=0.02, atol=0.05)
    medians = [median(each) for each in times.values()]
    for name, time in zip(calls, medians, strict=True):
        row: dict[str, Any] = {"tokens": tokens, "outputs": outputs, "inputs": inputs, "rank": rank}
        row |= {"kernel": name, "us": time, "time / bf16": ratio(time, medians[0])}
        report.add("Product", row)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("part", choices=("fidelity", "finetune", "product"))
    cli.add_argument("--models", nargs="+", default=MODELS, help="finetune takes the first")
    cli.add_argument("--windows", type=int, default=4, help="of 512 tokens, for fidelity")
    cli.add_argument("--steps", type=int, default=120)
    cli.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = cli.parse_args()
    if args.part == "product" and not torch.cuda.is_available():
        cli.error("product needs a GPU")
    report = Report(f"int8-{args.part}", args.out)
    torch.manual_seed(0)
    for name in args.models if args.part == "fidelity" else ():
        fidelity(report, name, args.windows)
    for sizes in PRODUCTS if args.part == "product" else ():
        product(report, *sizes)
    for seed in args.seeds if args.part == "finetune" else ():
        (before, exact), (_, int8) = (
            finetune(args.models[0], compute, seed, args.steps) for compute in (None, "int8")
        )
        row = {"seed": seed, "before": before, "exact": f"{exact:.4f}", "INT8": f"{int8:.4f}"}
        report.add("Held-out loss", row | {"difference, %": 100 * (int8 / exact - 1)})
    report.finish()


if __name__ == "__main__":
    main()
