"""The experts' kernels in plain torch. They read the groups' sizes on the host.

A *stack* is packed rows of shape (experts, rows, bytes). An input's rows are sorted by expert:
expert e has the *group* of rows from `ends[e - 1]` to `ends[e]`, which may be empty. An adapter's
*factor* has the shape (experts, rank, width), and a *narrow* matrix has `rank` columns.
With *sources*, the rows are not stored in that order: row i is `input[sources[i]]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RowFormat
from shardq.kernels import ops


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """The experts that have tokens, with their rows."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(first, end)) for expert, (first, end) in bounds if end > first)


def rows_of(input: Tensor, sources: Tensor | None) -> Tensor:
    return input if sources is None else input.index_select(0, sources)


def product(
    input: Tensor,
    sources: Tensor | None,
    stack: Tensor,
    fmt: RowFormat,
    transposed: bool,
    ends: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Write each group's `input @ weight.T + narrow @ factor + bias` to `out`.

    `thin` is the narrow matrix and the factor. If `transposed`, the product is `input @ weight`.
    """
    input = rows_of(input, sources)
    for expert, rows in _groups(ends):
        own_bias = None if bias is None else bias[expert]
        out[rows] = ops.linear(input[rows], stack[expert], fmt, own_bias, transposed)
        if thin is not None:
            out[rows].addmm_(thin[0][rows], thin[1][expert])


def chosen_product(
    input: Tensor, stack: Tensor, fmt: RowFormat, transposed: bool, choices: Tensor
) -> Tensor:
    """For inputs that are not sorted: row i of the result is from the expert `choices[i]`.

    Each row of `input` serves as many neighbouring choices as there are choices to a row.
    """
    out = input.new_empty(len(choices), fmt.columns if transposed else stack.shape[1])
    for expert in choices.unique().tolist():
        (rows,) = torch.where(choices == expert)
        tokens = input[rows // (len(choices) // len(input))]
        out[rows] = ops.linear(tokens, stack[expert], fmt, None, transposed)
    return out


def narrow(input: Tensor, sources: Tensor | None, factor: Tensor, ends: Tensor) -> Tensor:
    """Each group's `input @ factor.T`."""
    input = rows_of(input, sources)
    out = input.new_empty(len(input), factor.shape[1])
    for expert, rows in _groups(ends):
        out[rows] = input[rows] @ factor[expert].T
    return out


def outer(narrow: Tensor, wide: Tensor, sources: Tensor | None, ends: Tensor) -> Tensor:
    """Each group's `narrow.T @ wide`, which has a factor's shape. Zeros for an empty group."""
    wide = rows_of(wide, sources)
    out = wide.new_zeros(len(ends), narrow.shape[1], wide.shape[1])
    for expert, rows in _groups(ends):
        out[expert] = narrow[rows].T @ wide[rows]
    return out


def collect(rows: Tensor, places: Tensor) -> Tensor:
    """For each row of `places`, the sum of the `rows` that it names. Later places count as zero."""
    padded = F.pad(rows, (0, 0, 0, 1))
    total = rows.new_zeros(
        len(places), rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32)
    )
    for column in places.clamp(max=len(rows)).unbind(1):
        total += padded[column]
    return total.to(rows.dtype)
