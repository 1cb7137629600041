"""FP8 weights: a weight `P` times `P_scale_inv`, which compressed-tensors calls `P_scale`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shardq.hf.formats.files import Span, Stored
from shardq.hf.formats.matrices import Dense
from shardq.hf.formats.scales import Scales, discard_for_activations

_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Despite its name, the first multiplies too.
_SCALES = ("_scale_inv", "_scale")


class Float8(Dense):
    def __init__(self, stored: Stored, scales: Scales) -> None:
        super().__init__(stored)
        self.scales = scales

    def spans(self, start: int, stop: int) -> list[Span]:
        return [*super().spans(start, stop), self.scales.span(start, stop)]

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        scales = self.scales.spread(self.scales.of_rows(data[1], start, stop))
        return scales.mul_(super().values(data, start, stop).float())


def take_weights(tensors: dict[str, Stored], tiles: Sequence[tuple[int, int]]) -> dict[str, Float8]:
    """Remove the FP8 weights and their scales from `tensors`, and return the weights."""
    weights = {}
    for name, stored in list(tensors.items()):
        found = [name + suffix for suffix in _SCALES if name + suffix in tensors]
        if stored.dtype in _DTYPES and len(stored.shape) > 1 and found:
            scales = Scales(tensors.pop(found[0]), stored.shape, tiles)
            weights[name] = Float8(tensors.pop(name), scales)
            tensors.pop(f"{name}_zero_point", None)  # All zeros: asymmetric files are refused.
            discard_for_activations(tensors, name)
        elif found and len(stored.shape) > 1:
            # Either the values were only cast, and need the scale, or it has been applied.
            raise ValueError(
                f"{name} is stored as {stored.dtype}, not in FP8, but still has {found[0]}, so it "
                "is unclear whether that scale was applied. Restore the FP8 weight, or store the "
                "weight times its scale and remove the scale."
            )
    return weights
