"""Writes `fixtures/quantized` with the formats' own libraries, which are too heavy for CI.

    python -m tests.hf.make_quantized FOLDER [KIND...]

Each kind gets the library's checkpoint, and `decoded.safetensors` with what it decodes from that.
They were made with auto-gptq 0.7.1, gptqmodel 7.7.0, autoawq 0.2.9 and nvidia-modelopt 0.49.0.
"""

import copy
import importlib.util
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AwqConfig, GPTQConfig

SIZES = {
    **{"vocab_size": 16, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None},
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2}


def dense(family, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **(EXPERTS if "moe" in family else {}))
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def by_layer(pack, fields, family="llama", skipped=()):
    """`pack(key, linear)` gives the library's module for a layer, and its decoded weight."""

    def write(folder):
        model, decoded = dense(family, torch.float16), {}
        model.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        for key in [k for k in tensors if k.endswith("_proj.weight") and not k.endswith(skipped)]:
            linear = torch.nn.Linear(*tensors[key].shape[::-1], bias=False, dtype=torch.float16)
            linear.weight.data = tensors.pop(key)
            linear.weight.data[1].abs_().neg_()  # The highest zero point.
            layer, decoded[key] = pack(key, linear)
            tensors |= layer.state_dict(prefix=key.removesuffix("weight"))
        save_file({k: t.contiguous() for k, t in tensors.items()}, folder / "model.safetensors")
        model.config.quantization_config = fields()
        model.config.save_pretrained(folder)
        return decoded

    return write


def without_init(package):
    """Lets the package's layers be imported: its models need transformers 4."""
    sys.modules.setdefault(
        package, importlib.util.module_from_spec(importlib.util.find_spec(package))
    )


def gptq_scales(linear, group_size, sym):
    without_init("auto_gptq")
    from auto_gptq.quantization.quantizer import Quantizer

    quantizer, weight = Quantizer(), linear.weight.data.float()
    groups = weight.view(-1, weight.shape[1] if group_size < 0 else group_size)
    quantizer.configure(4, perchannel=True, sym=sym)
    quantizer.find_params(groups, weight=True)
    linear.weight.data = quantizer.quantize(groups).view_as(weight).half()
    return quantizer.scale.view(len(weight), -1), quantizer.zero.view(len(weight), -1)


def auto_gptq(group_size, sym):
    def pack(key, linear):
        scales, zeros = gptq_scales(linear, group_size, sym)
        from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

        # It gives every layer a bias.
        layer = QuantLinear(4, group_size, linear.in_features, linear.out_features, True)
        layer.pack(linear, scales, zeros, None)
        return layer, layer(torch.eye(linear.in_features, dtype=torch.float16)).T

    return by_layer(pack, lambda: GPTQConfig(4, group_size=group_size, sym=sym).to_dict())


def gptqmodel(format):
    def config():
        from gptqmodel import QuantizeConfig

        dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.v_proj": {"group_size": 64}}
        return QuantizeConfig(
            bits=4, group_size=32, sym=False, desc_act=False, format=format, dynamic=dynamic
        )

    def pack(key, linear):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.utils import model as formats

        size = config().dynamic_get(key.removesuffix(".weight"), "group_size", 32)
        linear.weight.data[2].abs_()  # A zero point of 0, which the first format wraps around.
        scales, zeros = gptq_scales(linear, size, sym=False)
        sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
        layer = TorchLinear(bits=4, group_size=size, sym=False, desc_act=False, **sizes)
        groups = torch.arange(linear.in_features, dtype=torch.int32) // size
        layer.pack_original(linear, scales, zeros, groups)
        layer.post_init()
        decoded = layer.dequantize_weight().T
        if format == "gptq":
            formats.convert_gptq_v2_to_v1_format_module(layer, config())
        return layer, decoded

    # Its notes hold a temporary folder's path.
    return by_layer(pack, lambda: config().to_dict() | {"meta": {}}, skipped="o_proj.weight")


def awq_layer(key, linear):
    without_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    linear.weight.data[2].abs_()
    linear.weight.data, *found = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
    scales, zeros = (each.T.contiguous() for each in found)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
    return layer, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T


def modelopt(family, in_fp8, folder):
    vars(torch.jit).setdefault("script", lambda function: function)  # torch 2.16 has none.
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, recipe = dense(family, torch.bfloat16), copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    recipe["quant_cfg"].append({"quantizer_name": "*o_proj*", "enable": False})
    if in_fp8:
        fp8 = {"num_bits": (4, 3), "axis": None}
        for name in (f"{in_fp8}weight_quantizer", f"{in_fp8}input_quantizer"):
            recipe["quant_cfg"].append({"quantizer_name": name, "cfg": fp8})
    mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
    with tempfile.TemporaryDirectory() as exported:
        export_hf_checkpoint(model, export_dir=exported)
        for name in ("config.json", "hf_quant_config.json", "model.safetensors"):
            (folder / name).write_bytes(Path(exported, name).read_bytes())
    tensors, decoded = load_file(folder / "model.safetensors"), {}
    for key, codes in tensors.items():
        scale = tensors.get(f"{key}_scale")
        if codes.dtype == torch.uint8:
            shape = torch.Size((len(codes), 2 * codes.shape[1]))
            decoded[key] = NVFP4QTensor(shape, torch.bfloat16, codes).dequantize(
                scale=scale, double_scale=tensors[f"{key}_scale_2"], block_sizes={-1: 16}
            )
        elif scale is not None:
            weight = FP8QTensor(codes.shape, torch.float32, codes)
            decoded[key] = weight.dequantize(scale=scale).bfloat16()
    return decoded


KINDS = {
    "gptq": auto_gptq(32, sym=True),
    "gptq-rows": auto_gptq(-1, sym=False),
    "gptq-asymmetric": gptqmodel("gptq"),
    "gptq-v2": gptqmodel("gptq_v2"),
    "awq": by_layer(
        awq_layer,
        lambda: AwqConfig(group_size=32, modules_to_not_convert=["o_proj"]).to_dict(),
        "qwen3_moe",
        skipped="o_proj.weight",
    ),
    "modelopt": partial(modelopt, "qwen3_moe", None),
    "modelopt-mixed": partial(modelopt, "llama", "*down_proj*"),
}

if __name__ == "__main__":
    for kind in sys.argv[2:] or KINDS:
        folder = Path(sys.argv[1], kind)
        folder.mkdir(parents=True, exist_ok=True)
        weights = {key: weight.contiguous() for key, weight in KINDS[kind](folder).items()}
        save_file(weights, folder / "decoded.safetensors")
        (folder / "generation_config.json").unlink(missing_ok=True)
