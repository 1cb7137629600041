"""The gated delta rule and the convolution before it, on samples that lie end to end.

[Note: forgetting at a sample's start] The rule multiplies its state by a decay at every token. A
decay that underflows to zero at each sample's first token starts that sample afresh. So the kernels
need no `cu_seqlens`, which fla reads on the host and a CUDA graph could not follow.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import fla_internals
from shardq.kernels.step import has_triton, kernels_for, reference
from shardq.nn.precision import autocast_off
from shardq.nn.samples import Samples

# The logarithm of a decay that is zero in float32, and no lower: sums of these lose precision.
_FORGET = -110.0
_CHUNK = 64


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, taps: Tensor, firsts: Tensor) -> Tensor:
        ctx.save_for_backward(input, taps)
        ctx.firsts = firsts
        return kernels_for(input).convolve_forward(input, taps, firsts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return kernels_for(grad).convolve_backward(*ctx.saved_tensors, ctx.firsts, grad), None, None


def causal_convolution(input: Tensor, weight: Tensor, samples: Samples) -> Tensor:
    """SiLU of a depthwise convolution of (tokens, channels). `weight` is `nn.Conv1d`'s."""
    taps = weight[:, 0].T.contiguous()
    convolve = reference.convolve_forward if taps.requires_grad else _Convolve.apply
    return convolve(input, taps, samples.firsts)


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype) -> Any:
    if not has_triton(device, dtype):
        return None
    try:
        return fla_internals.gated_delta_rule(device)
    except ImportError as error:
        warnings.warn(
            f"shardq runs the gated delta rule in plain torch, which is several times slower: "
            f"{error}. Run: pip install fla-core",
            stacklevel=1,
        )
        return None


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, samples: Samples
) -> Tensor:
    """The first three are (tokens, heads, size), the others (tokens, value heads).

    Queries and keys have unit length. Several value heads may share one of theirs.
    """
    if samples.length is None:  # See [Note: forgetting at a sample's start].
        starts = samples.firsts == torch.arange(len(query), device=query.device)
        log_decay = log_decay.masked_fill(starts[:, None], _FORGET)
    inputs = (query, key, value, log_decay, strength)
    rows = [x.unflatten(0, (-1, samples.length or len(query))) for x in inputs]
    kernel = _kernel(query.device, query.dtype) if len(query) > _CHUNK else None
    with autocast_off(query.device.type):
        return (kernel(*rows)[0] if kernel else by_chunks(*rows)).flatten(0, 1)


def by_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> Tensor:
    """The rule in plain torch, for tensors that start with (rows, length).

    With the state S, a token does `S = decay * S`, then `S += strength * k (v - k S)`, and reads
    `q S`. Within a chunk those corrections depend on each other through one triangular system.
    """
    length, dtype, size = query.shape[1], value.dtype, min(_CHUNK, query.shape[1])

    def chunked(tensor: Tensor) -> Tensor:
        """(chunks, rows, value heads, tokens, size)"""
        tensor = tensor.float().repeat_interleave(value.shape[2] // tensor.shape[2], 2)
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, -length % size))
        return tensor.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    inputs = query * query.shape[3] ** -0.5, key, value, log_decay[..., None], strength[..., None]
    query, key, value, log_decay, strength = map(chunked, inputs)
    causal = torch.ones(size, size, dtype=torch.bool, device=query.device).tril()
    # From token j to token i, summed on its own: a difference of running sums would cancel.
    between = (log_decay * causal.tril(-1)).cumsum(-2).exp() * causal
    from_start, to_end = log_decay.cumsum(-2).exp(), between[..., -1:, :].mT
    system = strength * (key @ key.mT) * between
    both = strength * torch.cat([value, key * from_start], -1)
    both = torch.linalg.solve_triangular(system, both, upper=False, unitriangular=True)
    written, erased = both.split([value.shape[-1], key.shape[-1]], -1)
    reads = query @ key.mT * between
    state, outputs = value.new_zeros(*value.shape[1:3], key.shape[-1], value.shape[-1]), []
    terms = written, erased, reads, query * from_start, key * to_end, from_start[..., -1:, :]
    for writes, erases, read, queries, keys, decay in zip(*terms, strict=True):
        corrections = writes - erases @ state
        outputs.append(queries @ state + read @ corrections)
        state = decay * state + keys.mT @ corrections
    return torch.cat(outputs, 2).transpose(1, 2)[:, :length].to(dtype)
