"""`NF4Config`: how a transformers model is quantized, and what its config.json says about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from shardq.format import FORMAT_VERSION, LATEST_VERSION, format_for
from shardq.quantize import convert
from shardq.tensor.nf4 import NF4Tensor
from shardq.tensor.packing import Packing

METHOD = "shardq"


@register_quantization_config(METHOD)
class NF4Config(QuantizationConfigMixin):
    """Quantize a transformers model to NF4 as it loads.

    The first four arguments and `table` are `to_nf4`'s. `skip_modules` names modules to leave
    dense, on top of those `quantize_` leaves: each entry is a run of whole parts of a dotted name,
    such as `"down_proj"` or `"layers.0"`, and may use `*`. The other two are `quantize_`'s.
    """

    # An instance sets these only where they differ: version 1 of config.json has no such fields.
    table = "nf4"
    quantize_embeddings = False
    experts_along_inputs = True
    packings: Sequence[dict[str, Any]] = ()  # A `Packing`'s fields, and the "weights" that have it.

    def __init__(
        self,
        block_size: int | None = None,
        scaler_block_size: int = 256,
        *,
        double_quant: bool = True,
        search: bool = True,
        skip_modules: Sequence[str] | None = None,
        quantize_embeddings: bool = False,
        experts_along_inputs: bool = True,
        table: str = "nf4",
    ) -> None:
        if isinstance(skip_modules, str):
            raise TypeError(f"skip_modules is a list of names: pass [{skip_modules!r}].")
        fmt = format_for(1, block_size, scaler_block_size, double_quant, search, table)
        self.quant_method = METHOD
        self.format_version = fmt.version
        self.block_size = fmt.block_size
        self.scaler_block_size = scaler_block_size
        self.double_quant = double_quant
        self.search = search
        self.skip_modules = list(skip_modules or ())
        if quantize_embeddings:
            self.quantize_embeddings = True
        if not experts_along_inputs:
            self.experts_along_inputs = False
        if fmt.served_as:
            self.table = fmt.served_as

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NF4Config) and vars(self) == vars(other)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        version, packings = fields.pop("format_version", FORMAT_VERSION), fields.pop("packings", [])
        if version not in range(FORMAT_VERSION, LATEST_VERSION + 1):
            raise ValueError(
                f"This model is stored in NF4 format version {version}, but this shardq reads "
                f"versions up to {LATEST_VERSION}. Upgrade shardq."
            )
        config, unused = super().from_dict(fields, True, **kwargs)
        if version > FORMAT_VERSION:
            config.format_version, config.packings = version, packings
        return (config, unused) if return_unused_kwargs else config

    def options(self) -> dict[str, Any]:
        """The keywords with which `quantize_` packs the same weights in the same way."""
        return {**options_of(self), "quantize_embeddings": self.quantize_embeddings}

    def servable(self, chosen: list[convert.Target]) -> list[convert.Target]:
        """Those of `chosen` that the table can hold."""
        fmt = format_for(1, **options_of(self))
        return convert.servable(chosen, fmt, self.experts_along_inputs)

    def packing_for(self, module: nn.Module, attribute: str) -> Packing:
        """What a dense weight is quantized to."""
        swapped = self.experts_along_inputs and convert.is_inputs_first(module, attribute)
        return Packing.chosen_by(swapped, **options_of(self))

    def stored_packing(self, name: str, prefix: str = "") -> Packing:
        """How a saved model holds a packed weight. The files may add or lack the model's prefix."""
        for key in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
            for entry in self.packings:
                if key in entry["weights"]:
                    return Packing(**{field: entry[field] for field in entry.keys() - {"weights"}})
        return Packing.chosen_by(**options_of(self))

    def describing(self, weights: dict[str, NF4Tensor], embeddings: bool) -> NF4Config:
        """The config of files that hold these weights: version 1 wherever that can say it."""
        usual, others = Packing.chosen_by(**options_of(self)), defaultdict(list)
        for name, weight in weights.items():
            packing = Packing.of(weight)
            assert packing is not None
            expected = replace(usual, swapped=packing.swapped).row_format(weight.shape)
            as_usual = weight.row_format.same_layout(expected)
            if packing.table == usual.table == "nf4" and not as_usual:
                raise ValueError(
                    f"{name} is packed as {weight.row_format}, which is not the model's "
                    "quantization_config. Use shardq.save_checkpoint for mixed formats."
                )
            if not (as_usual and packing.same_kind(usual)):
                others[packing].append(name)
        config = NF4Config(
            **options_of(self), skip_modules=self.skip_modules, quantize_embeddings=embeddings
        )
        if others or embeddings:
            versions = (weight.row_format.version for weight in weights.values())
            config.format_version = max(2, config.format_version, *versions)
            config.packings = [
                {**each.fields(), "weights": names} for each, names in others.items()
            ]
        return config


def options_of(source: NF4Config) -> dict[str, Any]:
    """The keywords with which `to_nf4` makes this format."""
    names = ("block_size", "scaler_block_size", "double_quant", "search", "table")
    return {name: getattr(source, name) for name in names}
