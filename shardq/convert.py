"""The released names of `shardq.quantize.convert`."""

from shardq.quantize.convert import Filter, Model, default_filter, quantize_, targets

__all__ = ["Filter", "Model", "default_filter", "quantize_", "targets"]
