"""`NF4Tensor` and its operations. Importing a module registers its handlers."""

from shardq.tensor import (  # noqa: F401
    casts,
    collectives,
    creation,
    fallback,
    fsdp,
    grouped,
    pickling,
    views,
    writes,
)
from shardq.tensor.linear import linear_nf4
from shardq.tensor.nf4 import NF4Tensor, to_nf4

__all__ = ["NF4Tensor", "linear_nf4", "to_nf4"]
