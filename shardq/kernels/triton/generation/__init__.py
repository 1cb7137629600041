"""Triton twins of `kernels/generation/reference.py`, for 16-bit tensors on sm_80 and later."""

from shardq.kernels.triton.generation.attend import attention
from shardq.kernels.triton.generation.product import adapted_linear
from shardq.kernels.triton.generation.recur import delta_rule

__all__ = ["adapted_linear", "attention", "delta_rule"]
