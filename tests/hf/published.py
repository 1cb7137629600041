"""Tiny checkpoints in the published formats, packed and decoded by the formats' own libraries."""

import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.hf import tiny

_SIZES = {**tiny.FAMILIES["llama"], "num_hidden_layers": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": _SIZES,
    "qwen3_moe": {**_SIZES, "moe_intermediate_size": 32, "num_experts": 3},
    # Its down_proj is square, as the real one's is, so a missed transpose would fit.
    "gpt_oss": {**_SIZES, "intermediate_size": 64, "num_local_experts": 3},
    "llama4_text": {**_SIZES, "intermediate_size": 96, "num_local_experts": 3},
}
STORED = Path(__file__).parents[1] / "fixtures/quantized"
_PROJECTION = re.compile(r".*_proj(\.weight)?")


def dense(path, family, **config):
    """Write a random bfloat16 model to `path`, the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = AutoConfig.for_model(family, **{**FAMILIES.get(family, _SIZES), **config})
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


def _write(path, tensors, decoded, quantization_config):
    """Make `path` the quantized checkpoint. Returns it, and a dense one of the same values."""
    twin = shutil.copytree(path, path.with_name(path.name + "-decoded"))
    for folder, state in ((path, tensors), (twin, decoded)):
        state = {key: t.detach().clone().contiguous() for key, t in state.items()}
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    if quantization_config:
        tiny.edit_config(path, quantization_config=quantization_config)
    return path, twin


def fp8(path, family, block=(16, 32), **options):
    config = FineGrainedFP8Config(weight_block_size=block, **options)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = load_file(dense(path, family) / "model.safetensors")
    decoded = dict(tensors)
    for key in filter(_PROJECTION.fullmatch, decoded):
        tensors |= Fp8Quantize(quantizer).convert({key: tensors[key]})
        pair = {"weight": tensors[key], "weight_scale_inv": tensors[f"{key}_scale_inv"].float()}
        values = Fp8Dequantize(quantizer).convert(pair)["weight"]
        decoded[key] = (values[0] if isinstance(values, list) else values).bfloat16()
    return _write(path, tensors, decoded, config.to_dict())


def scheme(preset, targets=("Linear",), **weights):
    found = preset_name_to_scheme(preset, list(targets))
    found.weights = found.weights.model_copy(update=weights)
    return found


def _compress(matrices, schemes, ignore=()):
    """The library's tensors for layers of these weights, its decoding, and its compressor."""
    model = nn.Module()
    for key, weight in matrices.items():
        parent, (*path, last, _) = model, key.split(".")
        for name in path:
            if not hasattr(parent, name):
                parent.add_module(name, nn.Module())
            parent = getattr(parent, name)
        parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
        getattr(parent, last).weight.data = weight.clone()
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        # The library leaves choosing scales to its callers: take each tile's extremes.
        weight, grid = layer.weight.detach(), (1, 1, *layer.weight_scale.shape)[-2:]
        tiles = weight.unflatten(1, (grid[1], -1)).unflatten(0, (grid[0], -1))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(*weight.aminmax())
        arguments = layer.quantization_scheme.weights
        scales, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    return tensors, {key: model.state_dict()[key] for key in matrices}, compressor


def compressed(path, family, *schemes, ignore=("lm_head", "re:.*(gate|router)$"), **config):
    """Llama 4's experts are stored apart, as llm-compressor stores them."""
    stored = load_file(dense(path, family, **config) / "model.safetensors")
    stacks = {key: stored.pop(key) for key in list(stored) if stored[key].dim() == 3}
    pieces = {}
    for key, stack in stacks.items():
        module, _, attribute = key.rpartition(".")
        parts = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]
        pieces[key] = [f"{module}.{e}.{part}.weight" for e in range(len(stack)) for part in parts]
        stored |= zip(pieces[key], stack.mT.flatten(0, 1).chunk(len(pieces[key])), strict=True)
    linear = {key: t for key, t in stored.items() if t.dim() == 2 and "embed" not in key}
    others = {key: t for key, t in stored.items() if key not in linear}
    tensors, decoded, compressor = _compress(linear, schemes, ignore)
    for key, stack in stacks.items():
        decoded[key] = torch.cat([decoded.pop(part) for part in pieces[key]]).view_as(stack.mT).mT
    folders = _write(path, tensors | others, decoded | others, None)
    compressor.update_config(str(path))
    return folders


def mxfp4(path):
    """transformers packs MXFP4 only on a GPU, so compressed-tensors packs and it decodes."""
    tensors = load_file(dense(path, "gpt_oss") / "model.safetensors")
    decoded = dict(tensors)
    for key in [key for key in decoded if decoded[key].dim() == 3]:
        stack = tensors.pop(key).mT
        packed, *_ = _compress({"all.weight": stack.flatten(0, 1)}, [scheme("MXFP4A16")])
        blocks = packed["all.weight_packed"].view(*stack.shape[:2], -1, 16)
        scales = packed["all.weight_scale"].view(blocks.shape[:-1])
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        decoded[key] = convert_moe_packed_tensors(blocks, scales)
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return _write(path, tensors, decoded, {"quant_method": "mxfp4", "modules_to_not_convert": left})


def stored(kind, path):
    """A checkpoint that `make_quantized` wrote with a library that is not installed."""
    shutil.copytree(STORED / kind, path, ignore=shutil.ignore_patterns("decoded.*"))
    tensors, decoded = (load_file(STORED / kind / f"{n}.safetensors") for n in ("model", "decoded"))
    layers = {key.rpartition(".")[0] for key in decoded}
    dense = {key: t for key, t in tensors.items() if key.rpartition(".")[0] not in layers}
    folder, twin = _write(path, tensors, dense | decoded, None)
    config = json.loads((twin / "config.json").read_text())
    del config["quantization_config"]
    (twin / "config.json").write_text(json.dumps(config))
    return folder, twin


def _in(family, *schemes, **options):
    return lambda path: compressed(
        path, family, *(s.model_copy(deep=True) for s in schemes), **options
    )


_INT4 = scheme("W4A16", group_size=32)
FOUR_BITS = {
    "mxfp4": mxfp4,
    "int4": _in("llama", _INT4, ignore=["lm_head", "model.layers.0.mlp.down_proj"]),
    "int4-rows": _in(
        "llama", scheme("W4A16", strategy="channel", group_size=None), intermediate_size=100
    ),
    "int4-groups-of-48": _in(
        "llama", scheme("W4A16", ["re:.*down_proj"], group_size=48), intermediate_size=96
    ),
    "int4-experts": _in("qwen3_moe", _INT4),
    "int4-llama4": _in("llama4_text", _INT4),
    "nvfp4": _in("qwen3_moe", scheme("NVFP4")),
    "nvfp4-llama4": _in("llama4_text", scheme("NVFP4A16")),
    "mxfp4-linear": _in("llama", scheme("MXFP4A16")),
    **{
        kind: partial(stored, kind)
        for kind in ("gptq", "gptq-rows", "gptq-asymmetric", "gptq-v2", "awq", "modelopt")
    },
}
EIGHT_BITS = {
    "block": lambda path: fp8(path, "qwen3_moe"),
    "block-fused": lambda path: fp8(path, "llama4_text"),
    "block-exponents": lambda path: fp8(path, "llama", scale_fmt="ue8m0"),
    "whole": lambda path: fp8(path, "llama4_text", block=None),
    "compressed-static": _in("llama", scheme("FP8")),
    "compressed-rows": _in("llama4_text", scheme("FP8_DYNAMIC")),
    "compressed-block": _in("qwen3_moe", scheme("FP8_BLOCK", block_structure=[16, 32])),
}


if __name__ == "__main__":
    for kind, write in (FOUR_BITS | EIGHT_BITS).items():
        write(Path(sys.argv[1], kind, "model"))
