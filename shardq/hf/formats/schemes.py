"""What a config's `quantization_config` says about the files, or that they cannot be read."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardq.format import BLOCK_SIZES
from shardq.hf.config import METHOD, NF4Config
from shardq.tensor.packing import Packing

# Powers of two fit a scale byte. compressed-tensors divides NVFP4's scales by the tensor's.
MXFP4 = Packing(32, table="fp4")
NVFP4 = Packing(16, double_quant=False, table="fp4", scale_type="e4m3_divided")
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
    method = fields.get("quant_method", "modelopt" if "quant_algo" in fields else "bitsandbytes")
    method = str(getattr(method, "value", method))
    if method == METHOD:
        return NF4Config.from_dict(fields)
    readers = {
        "bitsandbytes": _bnb,
        "fp8": _fp8,
        "mxfp4": _mxfp4,
        "compressed-tensors": _compressed,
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
        "compressed-tensors' FP8, NVFP4 and symmetric INT4, and NF4 from shardq or bitsandbytes: "
        "load the model's 16-bit checkpoint instead."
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


def _tile(sizes: Any) -> tuple[int, int]:
    sizes = [int(size) for size in sizes.split("x")] if isinstance(sizes, str) else sizes
    if len(sizes) != 2 or min(sizes) < 1:
        raise TypeError(f"{sizes} is no block size")
    return sizes[0], sizes[1]
