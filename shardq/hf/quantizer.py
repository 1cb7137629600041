"""The transformers quantizer: `from_pretrained(..., quantization_config=NF4Config())`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from shardq._compat import transformers_internals
from shardq._compat.transformers_internals import ConversionOps
from shardq.format import FORMAT_VERSION, LATEST_VERSION, RowFormat
from shardq.hf import trainers
from shardq.hf.optimize.experts import use_grouped_experts_
from shardq.kernels import ops
from shardq.quantize import convert, loading
from shardq.tensor.nf4 import NF4Tensor, own_rows
from shardq.tensor.packing import Packing

METHOD = "shardq"


@register_quantization_config(METHOD)
class NF4Config(QuantizationConfigMixin):
    """Quantize a transformers model to NF4 as it loads.

    The first four arguments are `to_nf4`'s. `skip_modules` names modules to leave dense, on top of
    those `quantize_` leaves: each entry is a run of whole parts of a dotted name, such as
    `"down_proj"` or `"layers.0"`, and may use `*`. The last two are `quantize_`'s.
    """

    # An instance sets these only where they differ: version 1 of config.json has no such fields.
    quantize_embeddings = False
    experts_along_inputs = True
    packings: Sequence[dict[str, Any]] = ()  # A `Packing`'s fields, and the "weights" that have it.

    def __init__(
        self,
        block_size: int = 64,
        scaler_block_size: int = 256,
        *,
        double_quant: bool = True,
        search: bool = True,
        skip_modules: Sequence[str] | None = None,
        quantize_embeddings: bool = False,
        experts_along_inputs: bool = True,
    ) -> None:
        if isinstance(skip_modules, str):
            raise TypeError(f"skip_modules is a list of names: pass [{skip_modules!r}].")
        self.quant_method = METHOD
        self.format_version = FORMAT_VERSION
        self.block_size = block_size
        self.scaler_block_size = scaler_block_size
        self.double_quant = double_quant
        self.search = search
        self.skip_modules = list(skip_modules or ())
        if quantize_embeddings:
            self.quantize_embeddings = True
        if not experts_along_inputs:
            self.experts_along_inputs = False
        RowFormat(1, **options_of(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NF4Config) and vars(self) == vars(other)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        version, packings = fields.pop("format_version", FORMAT_VERSION), fields.pop("packings", [])
        if version not in (FORMAT_VERSION, LATEST_VERSION):
            raise ValueError(
                f"This model is stored in NF4 format version {version}, but this shardq reads "
                f"versions up to {LATEST_VERSION}. Upgrade shardq."
            )
        config, unused = super().from_dict(fields, True, **kwargs)
        if version == LATEST_VERSION:
            config.format_version, config.packings = version, packings
        return (config, unused) if return_unused_kwargs else config

    def options(self) -> dict[str, Any]:
        """The keywords with which `quantize_` packs the same weights in the same way."""
        return {**options_of(self), "quantize_embeddings": self.quantize_embeddings}

    def packing_for(self, module: nn.Module, attribute: str) -> Packing:
        """What a dense weight is quantized to."""
        swapped = self.experts_along_inputs and convert.is_inputs_first(module, attribute)
        return Packing(**options_of(self), swapped=swapped)

    def stored_packing(self, name: str, prefix: str = "") -> Packing:
        """How a saved model holds a packed weight. The files may add or lack the model's prefix."""
        for key in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
            for entry in self.packings:
                if key in entry["weights"]:
                    return Packing(**{field: entry[field] for field in entry.keys() - {"weights"}})
        return Packing(**options_of(self))

    def describing(self, weights: dict[str, NF4Tensor], embeddings: bool) -> NF4Config:
        """The config of files that hold these weights: version 1 wherever that can say it."""
        usual, others = Packing(**options_of(self)), defaultdict(list)
        for name, weight in weights.items():
            packing = Packing.of(weight)
            assert packing is not None
            expected = replace(usual, swapped=packing.swapped).row_format(weight.shape)
            if packing.table == "nf4" and not weight.row_format.same_layout(expected):
                raise ValueError(
                    f"{name} is packed as {weight.row_format}, which is not the model's "
                    "quantization_config. Use shardq.save_checkpoint for mixed formats."
                )
            if not packing.same_kind(usual):
                others[packing].append(name)
        config = NF4Config(
            **options_of(self), skip_modules=self.skip_modules, quantize_embeddings=embeddings
        )
        if others or embeddings:
            config.format_version = LATEST_VERSION
            config.packings = [{**asdict(each), "weights": names} for each, names in others.items()]
        return config


def options_of(source: NF4Config | NF4Tensor) -> dict[str, Any]:
    """The keywords with which `to_nf4` makes this format."""
    names = ("block_size", "scaler_block_size", "double_quant", "search")
    return {name: getattr(source, name) for name in names}


@register_quantizer(METHOD)
class NF4Quantizer(HfQuantizer):
    """A saved weight keeps its key and leading dimensions, and holds its packed rows as uint8."""

    model: Any = None  # With the adapter around it, if shardq added that.
    folder: str | None = None  # The files that shardq loaded it from.
    cast_to: torch.dtype | None = None  # By FSDP2's mixed precision.

    @property
    def is_trainable(self) -> bool:
        # Trainer asks this, and its arguments may have been made after the model was loaded.
        if not isinstance(self.model, FSDPModule):
            _refuse_dense_broadcast()
        if self.model is not None:
            trainers.hand_over(self.model, self.cast_to)
        return True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._expected = {name: (p.shape, p.dtype) for name, p in model.named_parameters()}
        config = self.quantization_config
        self._targets = {
            name: config.packing_for(module, attribute)
            for module, attribute, name in convert.targets(model, None, config.quantize_embeddings)
            if not self._skips(name)
        }
        # A saved model says by its dtypes which weights are packed.
        everything = convert.targets(model, lambda *_: True, config.quantize_embeddings)
        self._candidates = {name for _, _, name in everything}
        for pattern in () if self.pre_quantized else self.quantization_config.skip_modules:
            if not any(_matches(name, pattern) for name in self._expected):
                raise ValueError(
                    f"skip_modules has {pattern!r}, which names no module of this model. "
                    "Use parts of the names in model.named_modules()."
                )

    def _skips(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.quantization_config.skip_modules)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        _refuse_dense_broadcast()
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if "disk" in places:
            raise ValueError(
                "NF4 weights cannot be offloaded to disk. Remove 'disk' from device_map."
            )
        kinds = {"cuda" if isinstance(p, int) else torch.device(p).type for p in places}
        if "cpu" in kinds and len(kinds) > 1:
            spilled = [name for name, place in device_map.items() if str(place) == "cpu"]
            raise ValueError(
                f"device_map leaves {', '.join(spilled[:3])} on the CPU, and accelerate cannot "
                "offload NF4 weights. Give the model more GPU memory, or load it with "
                "shardq.from_pretrained and fsdp_options={'offload_policy': CPUOffloadPolicy()}."
            )
        for place in places:
            ops.warm_up(torch.device(place))

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in (self._candidates if self.pre_quantized else self._targets)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name not in self._targets:
            return param.element_size()
        row_format = self._packing(model, param_name).row_format(param.shape)
        return row_format.row_bytes / row_format.columns

    def _packing(self, model: Any, name: str) -> Packing:
        if self.pre_quantized:
            return self.quantization_config.stored_packing(name, model.base_model_prefix)
        return self._targets[name]

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> Any:
        # Saved under the model's own keys: packed rows would not survive a transpose.
        return [] if self.pre_quantized else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        wrapped: dict[int, nn.Parameter] = {}
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            if name in self._expected:
                shape, dtype = self._expected[name]
                stored_packed = name in self._candidates and weight.dtype == torch.uint8
                packing = self._packing(model, name) if stored_packed else None
                expected = packing.rows_shape(shape) if packing else tuple(shape)
                # transformers leaves this check to the quantizer.
                if tuple(weight.shape) != expected:
                    raise ValueError(
                        f"{name} is stored with shape {tuple(weight.shape)}, but config.json "
                        f"describes {expected}. Restore the config saved with the weights."
                    )
                if packing and id(weight) not in wrapped:
                    packed = packing.wrap(weight.detach().contiguous(), shape, dtype)
                    wrapped[id(weight)] = nn.Parameter(packed, requires_grad=False)
            if id(weight) in wrapped:
                _set(model, name, wrapped[id(weight)])
            if isinstance(wrapped.get(id(weight), weight), NF4Tensor):
                loading.watch(model.get_submodule(name.rpartition(".")[0]))
        self.model = model
        use_grouped_experts_(model)
        trainers.declare_4bit(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if transformers_internals.has_loaded_adapter(model):
            return None, {}
        state = model.state_dict()
        if any(isinstance(weight, DTensor) for weight in state.values()):
            raise ValueError(
                "save_pretrained cannot write a sharded NF4 model. "
                "Use shardq.export or shardq.save_checkpoint."
            )
        packed = {name: weight for name, weight in state.items() if isinstance(weight, NF4Tensor)}
        embeddings = any(isinstance(m.weight, NF4Tensor) for m in convert.token_tables(model))
        model.config.quantization_config = self.quantization_config.describing(packed, embeddings)
        state.update({name: own_rows(weight) for name, weight in packed.items()})
        transformers_internals.save_under_own_keys(model)
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for owners in convert.owners_of(model).values():
            if isinstance(weight := getattr(*owners[0]), NF4Tensor):
                dense = nn.Parameter(weight.dequantize(dtype))
                for module, attribute in owners:
                    setattr(module, attribute, dense)
        trainers.withdraw_4bit(model)
        return model


class _Quantize(ConversionOps):
    def __init__(self, quantizer: NF4Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Any]:
        output = dict(input_dict)
        for name, value in input_dict.items():
            if self.quantizer.param_needs_quantization(model, name):
                dense = value[0] if isinstance(value, list) else value
                swapped = self.quantizer._packing(model, name).swapped
                packed = convert.pack(
                    dense, swapped, **options_of(self.quantizer.quantization_config)
                )
                output[name] = nn.Parameter(packed, requires_grad=False)
        return output


def attach(model: Any, config: NF4Config) -> None:
    """Let `save_pretrained` write a model that was quantized outside transformers."""
    model.config.quantization_config = config
    model.hf_quantizer = NF4Quantizer(config)
    trainers.declare_4bit(model)


def _refuse_dense_broadcast() -> None:
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true", "yes"):
        raise ValueError(
            "accelerate's cpu_ram_efficient_loading broadcasts dense weights, which would undo "
            "the quantization. Turn it off; shardq.from_pretrained loads with less memory."
        )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _set(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, parameter)
