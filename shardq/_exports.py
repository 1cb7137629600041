"""The formats of `shardq.export`. The command lists them before it imports transformers."""

from typing import Literal, get_args

Format = Literal[
    "adapter",
    "merged",
    "merged-original",
    "gguf",
    "merged-gguf",
    "compressed-tensors",
    "merged-compressed-tensors",
    "bitsandbytes",
    "merged-bitsandbytes",
]
FORMATS: tuple[str, ...] = get_args(Format)
# These round the merged weights to 4 bits, and so need calibration batches.
CALIBRATED = ("merged-gguf", "merged-compressed-tensors", "merged-bitsandbytes")
# These write the base exactly, and so need it in one of the tables that they hold.
EXACT_TABLES = {
    "gguf": ("iq4_nl", "int4", "mxfp4"),
    "compressed-tensors": ("int4", "mxfp4", "nvfp4"),
}
