"""The Triton kernels. Importing this package needs Triton."""

from shardq.kernels.triton.dequantize import decoder, dequantize
from shardq.kernels.triton.launch import device_tables
from shardq.kernels.triton.matmul import fused_linear
from shardq.kernels.triton.quantize import quantize
from shardq.kernels.triton.startup import check_toolchain, warm_up

__all__ = [
    "check_toolchain",
    "decoder",
    "dequantize",
    "device_tables",
    "fused_linear",
    "quantize",
    "warm_up",
]
