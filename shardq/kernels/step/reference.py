"""The training step's kernels in plain torch. They compute in float32 and round once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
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
# A chunk of attention's scores has a multiple of this many keys.
KEY_STEP = 64
# Of a float32's mantissa, by each 16-bit type.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Irrational shares of 2**16, which spread thresholds evenly: for a row, 8 columns, and one column.
DITHER_STEPS = (49471, 37345, 40503)


class Heads(NamedTuple):
    """Where some heads lie among a matrix's columns, and what is done to them."""

    start: int
    count: int  # type: ignore[assignment]
    size: int
    stride: int  # From one head's first column to the next's.
    # Which values rotate into each other: "halves" of the rotary part, or "pairs" of neighbours.
    rotary: str | None = None
    rotates_end: bool = False  # If only a part of a head rotates, which one.
    # An RMS norm before that: its epsilon, and what it adds to its weight, if it has one.
    norm: tuple[float, float] | None = None


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation, `gate * sigmoid(alpha * gate) * (up + 1)`. Gate and up alternate."""

    alpha: float
    limit: float


def dithered(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a float32 matrix up or down, as often as makes it right on average.

    The threshold follows from an element's place, so every pass gets the same result.
    """
    row, column = (torch.arange(n, dtype=torch.int32, device=values.device) for n in values.shape)
    by_row, by_span, by_column = DITHER_STEPS
    dither = (row[:, None] * by_row + column // 8 * by_span) ^ (column % 8 * by_column)
    bits = DROPPED_BITS[dtype]
    rounded = (values.view(torch.int32) + ((dither & 0xFFFF) >> 16 - bits)) & (-1 << bits)
    return rounded.view(torch.float32).to(dtype)


def decode_merged(
    packed: Tensor,
    fmt: RowFormat,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    """Write `weight + scale * up @ down` to `out`. A zero update leaves the decoded weight."""
    if down is None or up is None:
        out.copy_(ops.dequantize(packed, fmt, out.dtype))
        return
    weight, update = ops.dequantize(packed, fmt, torch.float32), up.float() @ down.float() * scale
    out.copy_(weight + update)
    if out.dtype in DROPPED_BITS:
        # An update of more than a few last bits is safe without a dither.
        is_small = update.abs() < weight.abs() * 2.0 ** (DROPPED_BITS[out.dtype] - 22)
        out.copy_(dithered(update.add_(weight.to(out.dtype)), out.dtype).where(is_small, out))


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


def _clamped(joined: Tensor, activation: ClampedSwiglu) -> tuple[Tensor, ...]:
    """The gate, its sigmoid, and the other factor."""
    (alpha, limit), values = activation, joined.float()
    gate, up = values[..., ::2].clamp(max=limit), values[..., 1::2].clamp(-limit, limit)
    return gate, torch.sigmoid(alpha * gate), up + 1


def gate_forward(joined: Tensor, activation: str | ClampedSwiglu) -> Tensor:
    """`activation(gate) * up`, for the two halves of the last dimension."""
    if isinstance(activation, ClampedSwiglu):
        gate, opening, up = _clamped(joined, activation)
        return (gate * opening * up).to(joined.dtype)
    gate, up = joined.float().chunk(2, -1)
    return _activate(gate, activation).mul_(up).to(joined.dtype)


def gate_backward(joined: Tensor, grad: Tensor, activation: str | ClampedSwiglu) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        (alpha, limit), (gate, opening, up) = activation, _clamped(joined, activation)
        slope = up * (1 + alpha * gate * (1 - opening)) * (joined[..., ::2] <= limit)
        slopes = torch.stack([slope, gate * (joined[..., 1::2].abs() <= limit)], -1)
        return (slopes * (grad * opening)[..., None]).flatten(-2).to(joined.dtype)
    gate, up = joined.float().chunk(2, -1)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    return torch.cat([grad_gate, grad * _activate(gate, activation)], -1).to(joined.dtype)


def weighted_gate_forward(joined: Tensor, shares: Tensor, activation: Any) -> Tensor:
    """`gate_forward` of a matrix, times a column of `shares`."""
    return gate_forward(joined.float(), activation).mul_(shares).to(joined.dtype)


def weighted_gate_backward(
    joined: Tensor, shares: Tensor, grad: Tensor, activation: Any
) -> tuple[Tensor, Tensor]:
    grad_shares = gate_forward(joined.float(), activation).mul_(grad).sum(1, keepdim=True)
    return gate_backward(joined, grad.float() * shares, activation), grad_shares.to(shares.dtype)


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


def _heads_of(matrix: Tensor, heads: Heads) -> Tensor:
    return matrix[:, heads.start :].unfold(1, heads.size, heads.stride)[:, : heads.count]


def _rotated_heads(values: Tensor, heads: Heads, cos: Tensor, sin: Tensor) -> Tensor:
    width, cos, sin = 2 * cos.shape[1], cos[:, None], sin[:, None]
    result = values.clone()
    part = result[..., -width:] if heads.rotates_end else result[..., :width]
    first, second = (
        part.chunk(2, -1) if heads.rotary == "halves" else (part[..., ::2], part[..., 1::2])
    )
    rotated = first * cos - second * sin, second * cos + first * sin
    first.copy_(rotated[0]), second.copy_(rotated[1])
    return result


def _head_weight(weight: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(()) if weight is None else weight


def heads_forward(joined: Tensor, heads: Heads, weight: Any, cos: Any, sin: Any) -> Tensor:
    """Some of a matrix's columns as (tokens, heads, size), normed and then rotated.

    `cos` and `sin` are (tokens, half of the rotary width).
    """
    values = _heads_of(joined, heads).float()
    if heads.norm:
        values = norm_forward(values, _head_weight(weight, values), heads.norm)[0]
    if heads.rotary:
        values = _rotated_heads(values, heads, cos, sin)
    return joined.new_empty(values.shape).copy_(values)


def heads_backward(
    joined: Any, heads: Heads, weight: Any, cos: Any, sin: Any, grad: Tensor, add: bool, out: Tensor
) -> None:
    """Write or `add` the gradient of those columns to `out`. Only a norm needs `joined`."""
    grad, target = grad.float(), _heads_of(out, heads)
    if heads.rotary:
        grad = _rotated_heads(grad, heads, cos, -sin)
    if heads.norm:
        values = _heads_of(joined, heads).float()
        grad = norm_backward(values, _head_weight(weight, values), heads.norm, grad)
    target.copy_(grad + target if add else grad)


def _earlier_tokens(input: Tensor, count: int, firsts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap, every token's input, and whether that lies in the token's sample."""
    age = (torch.arange(len(input), device=input.device) - firsts)[:, None]
    padded = F.pad(input.float(), (0, 0, count - 1, 0))
    return ((padded[tap : tap + len(input)], age >= count - 1 - tap) for tap in range(count))


def _convolved(input: Tensor, taps: Tensor, firsts: Tensor) -> Any:
    terms = zip(_earlier_tokens(input, len(taps), firsts), taps, strict=True)
    return sum(values * seen * tap for (values, seen), tap in terms)


def convolve_forward(input: Tensor, taps: Tensor, firsts: Tensor) -> Tensor:
    """SiLU of each channel's causal convolution. The last row of `taps` is for the token itself.

    `firsts` holds the first token of each token's sample.
    """
    return F.silu(_convolved(input, taps, firsts)).to(input.dtype)


def convolve_backward(input: Tensor, taps: Tensor, firsts: Tensor, grad: Tensor) -> Tensor:
    grad = torch.ops.aten.silu_backward(grad.float(), _convolved(input, taps, firsts))
    padded = grad.new_zeros(len(taps) - 1 + len(input), input.shape[1])
    for tap, (_, seen) in enumerate(_earlier_tokens(input, len(taps), firsts)):
        padded[tap : tap + len(input)] += grad * seen * taps[tap]
    return padded[len(taps) - 1 :].to(input.dtype)


def _masked_scores(logits: Tensor, earliest: Tensor, scale: float, cap: float | None) -> Any:
    """The scores, and their slope by the logits."""
    keys = torch.arange(logits.shape[2], device=logits.device)
    seen = (keys >= earliest[:, None]) & (keys <= keys[-len(earliest) :, None])
    scores, slope = logits * scale, scale
    if cap:
        squashed = torch.tanh(scores / cap)
        scores, slope = squashed * cap, scale * (1 - squashed.square())  # type: ignore[assignment]
    seen = seen.repeat_interleave(logits.shape[1] // len(earliest), 0)
    return scores.masked_fill_(~seen, -torch.inf), slope


def attention_softmax(
    logits: Tensor, earliest: Tensor, scale: float, cap: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weights and log-sum-exp of float32 `logits` of shape (key heads, queries x group, keys).

    A query sees the keys from its `earliest` to its own, and the last query's own is the last.
    """
    scores = _masked_scores(logits, earliest, scale, cap)[0]
    lse = scores.logsumexp(2)
    return scores.sub_(lse[..., None]).exp_().to(dtype), lse


def attention_softmax_backward(
    logits: Tensor,
    earliest: Tensor,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    grad_weights: Tensor,
    lse: Tensor,
    along: Tensor,
) -> tuple[Tensor, Tensor]:
    """The weights again, and the logits' gradient. `along` is `weights . grad_weights`."""
    scores, slope = _masked_scores(logits, earliest, scale, cap)
    weights = scores.sub_(lse[..., None]).exp_()
    return weights.to(dtype), (weights * (grad_weights - along[..., None]) * slope).to(dtype)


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
