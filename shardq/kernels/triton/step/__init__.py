"""Triton twins of `kernels/step/reference.py`, for 16-bit tensors on sm_80 and later."""

from shardq.kernels.triton.step.attention import attention_softmax, attention_softmax_backward
from shardq.kernels.triton.step.convolution import convolve_backward, convolve_forward
from shardq.kernels.triton.step.gate import (
    gate_backward,
    gate_forward,
    weighted_gate_backward,
    weighted_gate_forward,
)
from shardq.kernels.triton.step.heads import heads_backward, heads_forward
from shardq.kernels.triton.step.int8_product import int8_product
from shardq.kernels.triton.step.int8_rounding import decode_to_int8, measure_weight, round_to_int8
from shardq.kernels.triton.step.merge import decode_merged
from shardq.kernels.triton.step.norm import norm_backward, norm_forward
from shardq.kernels.triton.step.softmax import log_softmax_at

__all__ = [
    "attention_softmax",
    "attention_softmax_backward",
    "convolve_backward",
    "convolve_forward",
    "decode_merged",
    "decode_to_int8",
    "gate_backward",
    "gate_forward",
    "heads_backward",
    "heads_forward",
    "int8_product",
    "log_softmax_at",
    "measure_weight",
    "norm_backward",
    "norm_forward",
    "round_to_int8",
    "weighted_gate_backward",
    "weighted_gate_forward",
]
