"""What a config's `quantization_config` says about the files, or that they cannot be read."""

from __future__ import annotations

import fnmatch
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from shardq.format import BLOCK_SIZES
from shardq.hf.config import METHOD, NF4Config
from shardq.tensor.packing import Packing

# Powers of two fit a scale byte. compressed-tensors divides NVFP4's scales by the tensor's.
MXFP4 = Packing(32, table="fp4")
NVFP4 = Packing(16, double_quant=False, table="fp4", scale_type="e4m3_divided")
MODELOPT_NVFP4 = Packing(16, double_quant=False, table="fp4", scale_type="e4m3")
_PACKED_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_FP8_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized")


def int4(group_size: int | None) -> Packing:
    """A group, or with None a row, is held as blocks that repeat its scale."""
    block_size = math.gcd(group_size or 1024, BLOCK_SIZES[-1])
    if block_size not in BLOCK_SIZES:
        raise unsupported(f"INT4 in groups of {group_size}, which is no multiple of 16")
    return Packing(block_size, double_quant=False, table="int4")


@dataclass(frozen=True)
class Group:
    """Modules that are stored alike."""

    targets: tuple[str, ...]  # Names, classes, or "re:" and a pattern, as in compressed-tensors.
    packing: Packing | None  # None for FP8.
    tile: tuple[int, int] | None = None  # The rows and columns that share a scale, if not all.


@dataclass(frozen=True)
class Published:
    """A checkpoint in FP8, or in 4 bits with another table than NF4."""

    groups: tuple[Group, ...]
    ignored: tuple[str, ...] = ()
    layout: str = (
        ""  # Of files that name their tensors their own way: gptq, gptq_v2, awq, modelopt.
    )

    @property
    def has_four_bits(self) -> bool:
        return any(group.packing for group in self.groups)

    @property
    def tiles(self) -> list[tuple[int, int]]:
        return [group.tile for group in self.groups if group.tile]

    def group_of(self, module: nn.Module, name: str) -> Group | None:
        """The config's word on a module that holds a matrix, or stacks of them."""
        names, classes = _spellings(name), {kind.__name__ for kind in type(module).__mro__}
        if not hasattr(module, "weight"):  # Most files hold each expert as linear layers.
            names += [f"{each}.0.{part}" for each in names for part in ("gate_proj", "w1")]
            classes.add("Linear")

        def is_named(target: str) -> bool:
            if target.startswith("re:"):
                return any(re.match(target[3:], each) for each in names)
            return target in names

        if any(is_named(target) or target in classes for target in self.ignored):
            return None
        by_name = (group for group in self.groups if any(map(is_named, group.targets)))
        by_class = (group for group in self.groups if classes & set(group.targets))
        return next(by_name, None) or next(by_class, None)


def _spellings(name: str) -> list[str]:
    """transformers has moved the parts of its composite models since many files were written."""
    return [
        name,
        name.removeprefix("model."),
        name.replace("model.language_model.", "language_model.model."),
        name.replace("model.language_model.", "model."),
        f"language_model.{name}",
    ]


Scheme = NF4Config | Published | None


def saved_format(config: Any) -> Scheme:
    """None for dense weights and bitsandbytes' NF4. Refuses a format that cannot be read."""
    return scheme_of(
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
    )


def scheme_of(saved: Any) -> Scheme:
    if not saved:
        return None
    fields = saved if isinstance(saved, dict) else saved.to_dict()
    # NVIDIA's files name no method either.
    is_modelopt = fields.keys() & {"quant_algo", "quantization"}
    method = fields.get("quant_method", "modelopt" if is_modelopt else "bitsandbytes")
    method = str(getattr(method, "value", method))
    if method == METHOD:
        return NF4Config.from_dict(fields)
    readers = {
        "bitsandbytes": _bnb,
        "fp8": _fp8,
        "mxfp4": _mxfp4,
        "compressed-tensors": _compressed,
        "gptq": _gptq,
        "awq": _awq,
        "modelopt": _modelopt,
        "modelopt_fp4": _modelopt,
    }
    if method not in readers:
        raise unsupported(method.upper())
    try:
        return readers[method](fields)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise ValueError(
            f"The {method} quantization_config in config.json is incomplete ({error!r}). "
            "Restore the config saved with the weights."
        ) from error


def unsupported(kind: str) -> ValueError:
    return ValueError(
        f"This checkpoint is quantized as {kind}. shardq reads dense weights, FP8, MXFP4, "
        "compressed-tensors' FP8, NVFP4 and symmetric INT4, ModelOpt's FP8 and NVFP4, GPTQ and "
        "AWQ in 4 bits, and NF4 from shardq or bitsandbytes: load the model's 16-bit checkpoint "
        "instead."
    )


def reordered(evidence: str) -> ValueError:
    return ValueError(
        f"This checkpoint is GPTQ with reordered groups ({evidence}). Their weights are not side "
        "by side, so shardq's blocks cannot hold them exactly. Load one made with desc_act=False "
        "or static_groups=True, or the model's 16-bit checkpoint."
    )


def _bnb(fields: dict[str, Any]) -> None:
    if fields.get("load_in_8bit"):
        raise unsupported("8-bit")
    if fields.get("bnb_4bit_quant_type", "nf4") != "nf4":
        raise unsupported("FP4")


def _fp8(fields: dict[str, Any]) -> Published:
    if fields.get("expert_dtype", "fp8") != "fp8":
        raise unsupported(f"FP8 with {fields['expert_dtype']} experts")
    tile = fields.get("weight_block_size", (128, 128))
    return Published((Group(("Linear",), None, _tile(tile) if tile else None),))


def _mxfp4(fields: dict[str, Any]) -> Published:
    ignored = [f"re:{each}" for each in fields.get("modules_to_not_convert") or ()]
    # A star there stands for a layer's number.
    ignored = [each.replace(".*.", r"\.\d+\.") + r"(\.|$)" for each in ignored]
    return Published((Group((r"re:.*\.experts$",), MXFP4),), tuple(ignored))


def _compressed(fields: dict[str, Any]) -> Published:
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported(f"compressed-tensors' {fields['sparsity_config']['format']}")
    if fields.get("transform_config"):
        raise unsupported("compressed-tensors with rotated weights (transform_config)")
    groups = tuple(
        _compressed_group(group, group.get("format") or fields["format"])
        for group in (fields.get("config_groups") or {}).values()
        if group["weights"]
    )
    ignored = tuple(fields.get("ignore") or ())
    for target in (*ignored, *(target for group in groups for target in group.targets)):
        re.compile(target[3:] if target.startswith("re:") else "")
    return Published(groups, ignored)


def _compressed_group(group: dict[str, Any], file_format: str) -> Group:
    weights, targets = group["weights"], tuple(group["targets"])
    kind = ("FP" if weights.get("type") == "float" else "INT") + str(weights["num_bits"])
    size = weights.get("group_size")
    size = size if size and size > 0 else None
    tile = (1, size) if size else None
    if not weights.get("symmetric", True):
        raise unsupported(f"compressed-tensors' asymmetric {kind}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise unsupported(f"compressed-tensors' {kind} with reordered groups (actorder)")
    if kind == "FP8" and file_format in (*_FP8_FORMATS, "mixed-precision"):
        blocks = weights.get("block_structure")
        return Group(targets, None, _tile(blocks) if blocks else tile)
    if file_format in (*_PACKED_FORMATS, "mixed-precision") and weights.get("strategy") != "block":
        if kind == "INT4":
            return Group(targets, int4(size), tile)
        if kind == "FP4" and size in (16, 32):
            return Group(targets, NVFP4 if size == 16 else MXFP4, tile)
    raise unsupported(f"compressed-tensors' {kind} ({file_format})")


def _with_zero_points(target: str, fields: dict[str, Any], offsets: bool) -> Group:
    name = fields["quant_method"].upper()
    if fields["bits"] != 4:
        raise unsupported(f"{name} in {fields['bits']} bits")
    if not fields.get("group_size"):
        raise unsupported(f"{name} with no group_size")
    size = fields["group_size"] if fields["group_size"] > 0 else None
    packing = replace(int4(size), scale_type="float16", offsets=offsets)
    return Group((target,), packing, (1, size) if size else None)


def _gptq(fields: dict[str, Any]) -> Published:
    layout = (fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    layout = "marlin" if fields.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the layout {layout}")
    if fields.get("pack_dtype", "int32") != "int32":
        raise unsupported(f"GPTQ packed in {fields['pack_dtype']}")
    if fields.get("rotation"):
        raise unsupported("GPTQ with rotated weights")
    # GPTQModel's exceptions: "-:" and a pattern leaves layers dense, and "+:" changes settings.
    chosen, ignored = {}, []
    for rule, changes in (fields.get("dynamic") or {}).items():
        pattern = "re:" + re.compile(re.sub(r"^[+-]:", "", rule)).pattern
        if rule.startswith("-:"):
            ignored.append(pattern)
        else:
            chosen[pattern] = fields | changes
    chosen["Linear"] = fields
    offsets = not all(each.get("sym", True) for each in chosen.values())
    groups = []
    for target, each in chosen.items():
        groups.append(_with_zero_points(target, each, offsets))
        if each.get("desc_act") and each["group_size"] > 0 and not each.get("static_groups"):
            raise reordered("its config sets desc_act")
    return Published(tuple(groups), tuple(ignored), layout)


def _awq(fields: dict[str, Any]) -> Published:
    layout = fields.get("version") or fields.get("format") or "gemm"
    layout = getattr(layout, "value", layout).lower()
    if layout != "gemm":
        raise unsupported(f"AWQ in the layout {layout}")
    parts = fields.get("modules_to_not_convert") or ()
    ignored = tuple(rf"re:(.*\.)?{re.escape(part)}(\.|$)" for part in parts)
    group = _with_zero_points("Linear", fields, offsets=True)
    return Published((group,), ignored, "awq")


def _modelopt(fields: dict[str, Any]) -> Published:
    fields = fields.get("quantization", fields)  # As hf_quant_config.json has it.
    mixed = fields["quant_algo"] == "MIXED_PRECISION"
    targets: dict[Packing | None, list[str]] = {}
    for name, layer in (fields["quantized_layers"] if mixed else {"Linear": fields}).items():
        kind, size = layer["quant_algo"], layer.get("group_size") or 16
        if kind in ("NVFP4", "W4A16_NVFP4") and size != 16:
            raise unsupported(f"ModelOpt's {kind} in groups of {size}")
        if kind not in ("NVFP4", "W4A16_NVFP4", "FP8"):
            raise unsupported(f"ModelOpt's {kind}")
        targets.setdefault(None if kind == "FP8" else MODELOPT_NVFP4, []).append(name)
    groups = tuple(Group(tuple(names), packing) for packing, names in targets.items())
    wildcards = fields.get("ignore") or fields.get("exclude_modules") or ()
    return Published(groups, tuple(f"re:{fnmatch.translate(w)}" for w in wildcards), "modelopt")


def _tile(sizes: Any) -> tuple[int, int]:
    sizes = [int(size) for size in sizes.split("x")] if isinstance(sizes, str) else sizes
    if len(sizes) != 2 or min(sizes) < 1:
        raise TypeError(f"{sizes} is no block size")
    return sizes[0], sizes[1]
