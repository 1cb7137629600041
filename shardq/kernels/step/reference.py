"""The training step's kernels in plain torch. They compute in float32 and round once."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import RowFormat
from shardq.kernels import ops

# The width of the Hadamard rotation that spreads outliers before rounding to INT8.
ROTATION = 64
# Keeps the scale of an all-zero vector invertible.
SMALLEST_PEAK = 1e-30
_SOFTMAX_ELEMENTS = 1 << 24


class HeadNorms(NamedTuple):
    """An RMS norm of each query and key head, which multiplies by `offset + weight`."""

    query: Tensor
    key: Tensor
    epsilon: float
    offset: float


def decode_merged(
    packed: Tensor,
    fmt: RowFormat,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    """Write `weight + scale * up @ down` to `out`."""
    if down is None or up is None:
        out.copy_(ops.dequantize(packed, fmt, out.dtype))
        return
    weight = ops.dequantize(packed, fmt, torch.float32)
    out.copy_(weight.addmm_(up.float(), down.float(), alpha=scale))


@functools.cache
def hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthogonal and symmetric, so rotating both operands leaves their product unchanged."""
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        while len(matrix) < ROTATION:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
        return (matrix / ROTATION**0.5).to(device, dtype)


def _rotated(matrix: Tensor) -> Tensor:
    blocks = matrix.float().reshape(-1, ROTATION)
    return (blocks @ hadamard(torch.float32, matrix.device)).view(matrix.shape)


def _rounded(matrix: Tensor, peaks: Tensor) -> Tensor:
    return matrix.mul_(127 / peaks[:, None]).round_().clamp_(-127, 127).to(torch.int8)


def round_to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate along the last dimension and round. Returns the codes and each vector's peak."""
    rotated = _rotated(matrix)
    peaks = rotated.abs().amax(1).clamp_(min=SMALLEST_PEAK)
    return _rounded(rotated, peaks), peaks


def measure_weight(
    packed: Tensor, fmt: RowFormat, dtype: torch.dtype, transposed: bool, peaks: Tensor
) -> None:
    """Raise `peaks` to those of the rotated weight, or of its transpose."""
    weight = ops.dequantize(packed, fmt, dtype)
    torch.maximum(peaks, _rotated(weight.T if transposed else weight).abs().amax(1), out=peaks)


def decode_to_int8(
    packed: Tensor, fmt: RowFormat, dtype: torch.dtype, transposed: bool, peaks: Tensor, out: Tensor
) -> None:
    """Write the rotated, rounded weight or its transpose to `out`, which may be strided."""
    weight = ops.dequantize(packed, fmt, dtype)
    out.copy_(_rounded(_rotated(weight.T if transposed else weight), peaks))


def int8_product(
    left: Tensor,
    left_peaks: Tensor,
    right: Tensor,
    right_peaks: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    """Write `left @ right.T` in its real scale, plus `thin[0] @ thin[1].T`, to `out`."""
    product = (left.float() @ right.float().T).mul_(left_peaks[:, None] / 127)
    product.mul_(right_peaks / 127)
    out.copy_(product if thin is None else product.addmm_(thin[0].float(), thin[1].float().T))


def _activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


def gate_forward(joined: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, for the two halves of the last dimension."""
    gate, up = joined.float().chunk(2, -1)
    return _activate(gate, activation).mul_(up).to(joined.dtype)


def gate_backward(joined: Tensor, grad: Tensor, activation: str) -> Tensor:
    gate, up = joined.float().chunk(2, -1)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    return torch.cat([grad_gate, grad * _activate(gate, activation)], -1).to(joined.dtype)


def weighted_gate_forward(joined: Tensor, shares: Tensor, activation: str) -> Tensor:
    """`gate_forward` of a matrix, times a column of `shares`."""
    return gate_forward(joined.float(), activation).mul_(shares).to(joined.dtype)


def weighted_gate_backward(
    joined: Tensor, shares: Tensor, grad: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grad_shares = gate_forward(joined.float(), activation).mul_(grad).sum(1, keepdim=True)
    return gate_backward(joined, grad.float() * shares, activation), grad_shares.to(shares.dtype)


def _swap_halves(heads: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _split(joined: Tensor, counts: tuple[int, int]) -> tuple[Tensor, ...]:
    sizes = [counts[0], counts[1], counts[1]]
    return joined.float().unflatten(-1, (sum(sizes), -1)).split(sizes, -2)


def _inverse_rms(values: Tensor, epsilon: float) -> Tensor:
    return (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def norm_forward(
    input: Tensor, weight: Tensor, settings: Any, addend: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An RMS norm of `input + addend`, and that sum. `settings` are (epsilon, weight's offset)."""
    total = input if addend is None else input + addend
    values = total.float()
    normed = values * _inverse_rms(values, settings[0]) * (settings[1] + weight.float())
    return normed.to(input.dtype), total


def norm_backward(
    input: Tensor, weight: Tensor, settings: Any, grad: Tensor, addend: Tensor | None = None
) -> Tensor:
    """The gradient of what was normed, plus `addend`."""
    values, grad = input.float(), grad * (settings[1] + weight.float())
    inverse = _inverse_rms(values, settings[0])
    grad = inverse * (grad - values * (grad * values).mean(-1, keepdim=True) * inverse**2)
    return (grad if addend is None else grad + addend).to(input.dtype)


def heads_forward(
    joined: Tensor, cos: Tensor, sin: Tensor, counts: tuple[int, int], norms: HeadNorms | None
) -> tuple[Tensor, ...]:
    """Cut (batch, length, features) into query, key and value heads; norm and turn the first two.

    `counts` are the numbers of query and of key heads. `cos` and `sin` are (batch or 1, length,
    head size). The results are (batch, length, heads, head size).
    """
    *turned, value = _split(joined, counts)
    for index, heads in enumerate(turned):
        if norms is not None:
            heads = norm_forward(heads, norms[:2][index], norms[2:])[0]
        turned[index] = heads * cos.unsqueeze(2) + _swap_halves(heads) * sin.unsqueeze(2)
    return tuple(heads.to(joined.dtype, copy=True).contiguous() for heads in (*turned, value))


def heads_backward(
    grads: tuple[Tensor, ...], cos: Tensor, sin: Tensor, joined: Any, norms: HeadNorms | None
) -> Tensor:
    """The gradient of `joined`, whose values are needed only with `norms`."""
    *turned, value = (grad.float() for grad in grads)
    for index, grad in enumerate(turned):
        grad = grad * cos.unsqueeze(2) - _swap_halves(grad * sin.unsqueeze(2))
        if norms is not None:
            heads = _split(joined, (grads[0].shape[2], grads[1].shape[2]))[index]
            grad = norm_backward(heads, norms[:2][index], norms[2:], grad)
        turned[index] = grad
    return torch.cat([*turned, value], 2).flatten(2).to(grads[0].dtype)


def log_softmax_at(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, differentiate: bool
) -> Tensor:
    """Each target's log-probability under `cap * tanh(logits * scale / cap)`.

    With `differentiate`, `logits` is overwritten by that value's gradient, less the factor `scale`.
    """
    step, picked = max(1, _SOFTMAX_ELEMENTS // logits.shape[1]), []
    for some, wanted in zip(logits.split(step), targets[:, None].split(step), strict=True):
        scores = some.float() * scale
        squashed = scores.div_(cap).tanh_() if cap else scores
        scores = (squashed * cap if cap else scores).log_softmax(-1)
        picked.append(scores.gather(1, wanted))
        if differentiate:
            scores.exp_().scatter_(1, wanted, picked[-1].expm1())
            some.copy_(scores.mul_(squashed.square_().sub_(1)) if cap else scores.neg_())
    return torch.cat(picked).squeeze(1)
