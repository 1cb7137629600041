"""Triton twins of `shardq.kernels.grouped.reference`. None of them waits for the device."""

from shardq.kernels.triton.grouped.collect import collect
from shardq.kernels.triton.grouped.factors import narrow, outer
from shardq.kernels.triton.grouped.product import chosen_product, product

__all__ = ["chosen_product", "collect", "narrow", "outer", "product"]
