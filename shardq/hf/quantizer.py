"""The transformers quantizer: `from_pretrained(..., quantization_config=NF4Config())`.

Importing any part of `shardq.hf` imports this, to register it. So PEFT and the fast path are
imported only once there is a model.
"""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.quantizers import HfQuantizer, register_quantizer

from shardq._compat import transformers_internals
from shardq._compat.transformers_internals import ConversionOps
from shardq.hf.config import METHOD, NF4Config, options_of
from shardq.kernels import ops
from shardq.quantize import convert, loading, tensor_scales
from shardq.tensor.nf4 import NF4Tensor, own_rows
from shardq.tensor.packing import Packing


@register_quantizer(METHOD)
class NF4Quantizer(HfQuantizer):
    """A saved weight keeps its key and leading dimensions, and holds its packed rows as uint8."""

    model: Any = None  # With the adapter around it, if shardq added that.
    folder: str | None = None  # The files that shardq loaded it from.
    cast_to: torch.dtype | None = None  # By FSDP2's mixed precision.

    @property
    def is_trainable(self) -> bool:
        from shardq.hf import trainers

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
        chosen = convert.targets(model, None, config.quantize_embeddings)
        chosen = [target for target in chosen if not self._skips(target[2])]
        if not self.pre_quantized:
            chosen = config.servable(chosen)
        self._targets = {name: config.packing_for(module, key) for module, key, name in chosen}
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
        from shardq.hf import trainers
        from shardq.hf.optimize.experts import use_grouped_experts_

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
        if not self.pre_quantized:
            tensor_scales.share_({name: model.get_parameter(name) for name in self._targets})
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
        from shardq.hf import trainers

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
    from shardq.hf import trainers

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
