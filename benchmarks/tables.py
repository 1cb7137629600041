"""KL divergence from the dense model in the servers' tables, beside llama.cpp's own quantizer.

`llama-quantize` has to be on PATH, and `gguf` installed. It gets the same matrices, and an
importance matrix from the tokens that calibration sees. Results are decoded and run in float32.
"""

from __future__ import annotations

import copy
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import texts
from benchmarks.quality import MODELS, compared, standard_error, states
from benchmarks.report import Report, default_device, parser, ratio
from shardq import NF4Tensor, quantize_
from shardq.convert import targets
from shardq.format import SERVED

# The tables that llama-quantize writes for dense layers, by its names for them.
LLAMA_TYPES = {"int4": "Q4_0", "iq4_nl": "IQ4_NL"}


def importance(model: nn.Module, windows: Tensor) -> dict[str, Tensor]:
    """What `llama-imatrix` collects: for each matrix, the sum of each input's squares."""
    sums: dict[str, Tensor] = {}

    def watch(module: nn.Module, name: str) -> torch.utils.hooks.RemovableHandle:
        def add(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            sums[name] = args[0].flatten(0, -2).square().sum(0).cpu() + sums.get(name, 0)

        return module.register_forward_pre_hook(add)

    hooks = [watch(module, name) for module, _, name in targets(model)]
    for ids in windows:
        model.base_model(ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return sums


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_llama_quantize(
    model: nn.Module, sums: dict[str, Tensor], tokens: int, kind: str
) -> dict[str, Tensor]:
    """Each matrix poses as a layer of a Llama, so that any architecture can be measured."""
    weights = {name: getattr(module, key) for module, key, name in targets(model)}
    turned = {name for module, _, name in targets(model) if not isinstance(module, nn.Linear)}
    names = {f"blk.{index}.ffn_up.weight": name for index, name in enumerate(weights)}
    with tempfile.TemporaryDirectory() as folder:
        dense, matrix, packed = (Path(folder, f"{n}.gguf") for n in ("dense", "imatrix", "packed"))
        writer, imatrix = gguf.GGUFWriter(dense, "llama"), gguf.GGUFWriter(matrix, "llama")
        writer.add_block_count(len(names))
        writer.add_context_length(tokens)
        writer.add_embedding_length(64)
        writer.add_feed_forward_length(64)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        imatrix.add_array("imatrix.datasets", ["calibration"])
        imatrix.add_uint32("imatrix.chunk_count", 1)
        imatrix.add_uint32("imatrix.chunk_size", tokens)
        for alias, name in names.items():
            rows = weights[name].T if name in turned else weights[name]
            writer.add_tensor(alias, rows.contiguous().cpu().numpy())
            imatrix.add_tensor(f"{alias}.in_sum2", sums[name][None].numpy())
            imatrix.add_tensor(f"{alias}.counts", torch.full((1, 1), float(tokens)).numpy())
        _finish(writer)
        _finish(imatrix)
        command = ["llama-quantize", "--pure", "--imatrix", matrix, dense, packed, kind]
        run = subprocess.run([*command, str(torch.get_num_threads())], capture_output=True)
        if run.returncode:
            raise RuntimeError(f"llama-quantize failed: {run.stderr.decode()[-280:]!r}")
        decoded = {}
        for tensor in gguf.GGUFReader(packed).tensors:
            assert tensor.tensor_type.name == kind, f"{tensor.name} is {tensor.tensor_type.name}"
            rows = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
            decoded[names[tensor.name]] = rows.T if names[tensor.name] in turned else rows
    return decoded


def by_shardq(model: nn.Module, table: str, calibration: Tensor | None) -> dict[str, Tensor]:
    batches = None if calibration is None else calibration.split(2)
    packed = quantize_(copy.deepcopy(model), table=table, calibration=batches)
    return {n: w.dequantize() for n, w in packed.named_parameters() if isinstance(w, NF4Tensor)}


@torch.no_grad()
def measure(
    report: Report,
    name: str,
    tables: list[str],
    uncalibrated: bool,
    calibration: Tensor,
    held_out: dict[str, Tensor],
) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(calibration.device).eval().requires_grad_(False)
    exact = {kind: states(model, windows) for kind, windows in held_out.items()}
    sums = importance(model, calibration) if set(tables) & set(LLAMA_TYPES) else {}

    def add(table: str, by: str, weights: dict[str, Tensor], rival: dict[str, float]) -> dict:
        twin, row = copy.deepcopy(model), {"table": table, "by": by}
        twin.load_state_dict(weights, strict=False)
        for kind, windows in held_out.items():
            divergences, _ = compared(twin, windows, exact[kind])
            row[f"{kind}: KL"] = statistics.mean(divergences)
            row[f"{kind}: standard error"] = standard_error(divergences)
            row[f"{kind}: share"] = ratio(statistics.mean(divergences), rival.get(f"{kind}: KL"))
        report.add(name, row)
        return row

    for table in tables:
        rival = {}
        if table in LLAMA_TYPES:
            theirs = by_llama_quantize(model, sums, calibration.numel(), LLAMA_TYPES[table])
            rival = add(table, "llama-quantize", theirs, {})
        if uncalibrated:
            add(table, "shardq", by_shardq(model, table, None), rival)
        add(table, "shardq, calibrated", by_shardq(model, table, calibration), rival)


def main() -> None:
    cli = parser(__doc__)
    cli.add_argument("--models", nargs="+", default=MODELS)
    cli.add_argument("--tables", nargs="+", default=list(LLAMA_TYPES), choices=["nf4", *SERVED])
    cli.add_argument("--uncalibrated", action="store_true", help="also without calibration")
    cli.add_argument("--windows", type=int, default=4)
    cli.add_argument("--calibrate", type=int, default=16, help="windows to calibrate on")
    cli.add_argument("--length", type=int, default=512)
    args = cli.parse_args()

    parts, report, device = texts.reference(), Report("tables", args.out), default_device()
    report.notes.append(
        f"Calibrated on {args.calibrate} windows of {args.length} tokens, and measured on "
        f"{args.windows} of the same kind and of licences. KL is in nats a token, and a share is "
        "of llama-quantize's. Embeddings and heads are dense."
    )
    for name in args.models:
        with report.attempt(name):
            tokenizer = AutoTokenizer.from_pretrained(name)
            calibration = texts.windows(tokenizer, parts["training"], args.calibrate, args.length)
            kinds = {"same kind": parts["held out"], "other kind": texts.licences()}
            held_out = {
                kind: texts.windows(tokenizer, text, args.windows, args.length).to(device)
                for kind, text in kinds.items()
            }
            measure(report, name, args.tables, args.uncalibrated, calibration.to(device), held_out)
    report.finish()


if __name__ == "__main__":
    main()
