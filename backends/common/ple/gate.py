"""The gate. A stream of a token comes down to two numbers, its `Scales`; the rest is per channel."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import AlignedView, Launcher, View, follow_previous_kernel
from ..numbers import rounded
from ..ptx import schedule_fence
from .ptx import narrow, widen
from .rows import Channels, Row, RowSettings, load_row, prefetch_run, program_share, store_row

_FEW_PROGRAMS = tl.constexpr(512)
_CHANNELS_PER_THREAD = 24
"""At most. Fewer spend more of the time on exchanges between warps, and more leave too few warps."""


class Operands(NamedTuple):
    """One stream of one token."""

    key: Any
    value: Any
    hidden: Any
    key_weight: Any
    query_weight: Any


class Scales(NamedTuple):
    gate: Any
    inverse_rms: Any
    """Of the gated value."""


@triton.jit
def load_weight(weight: View, channels: Channels) -> tl.tensor:
    return tl.load(weight.ptr + channels.in_row, channels.mask, other=0.0)


@triton.jit
def load_operands(
    key: View, value: View, hidden: View, key_weight: View, query_weight: View, row: Row, stream: Channels
) -> Operands:
    return Operands(
        load_row(key, row, stream.in_row, stream.mask),
        load_row(value, row, stream.in_stream, stream.mask),
        load_row(hidden, row, stream.in_row, stream.mask),
        load_weight(key_weight, stream),
        load_weight(query_weight, stream),
    )


@triton.jit
def prefetch_stream(
    key: View,
    value: View,
    hidden: View,
    weights: tl.tuple,
    token: tl.tensor,
    stream: Channels,
    S: tl.constexpr,
) -> None:
    """For use while the previous kernel runs. It pays only if the batch is too small to fill the card."""
    small = tl.num_programs(0) <= _FEW_PROGRAMS
    prefetch_run(key.ptr + token * key.strides[0] + stream.first, S.width, small)
    prefetch_run(hidden.ptr + token * hidden.strides[0] + stream.first, S.width, small)
    prefetch_run(value.ptr + token * value.strides[0], S.width, small)
    for which in tl.static_range(len(weights)):
        prefetch_run(weights[which].ptr + stream.first, S.width, token == 0)


@triton.jit
def _terms(x: tl.tensor, stream: Channels) -> tl.tensor:
    """For a sum over the stream. Adding -0 changes nothing, so the compiler can leave it out."""
    return tl.where(stream.mask, x, tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _squares(x: tl.tensor, stream: Channels) -> tl.tensor:
    return _terms(widen(x) * widen(x), stream)


@triton.jit
def _inverse_rms(squares: tl.tensor, eps: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, 0) * (1 / S.width) + eps)


@triton.jit
def _norm(x: tl.tensor, inverse_rms: tl.tensor, weight: tl.tensor) -> tl.tensor:
    unit = widen(x) * inverse_rms
    return narrow(tl.fma(unit, widen(weight), unit), x.dtype)


@triton.jit
def find_scales(operands: Operands, stream: Channels, eps: tl.tensor, S: tl.constexpr) -> Scales:
    A: tl.constexpr = operands.key.dtype
    # Joined, the two sums share one exchange between warps.
    squares = tl.join(_squares(operands.key, stream), _squares(operands.hidden, stream))
    key_scale, query_scale = tl.split(_inverse_rms(squares, eps, S))
    key = _norm(operands.key, key_scale, operands.key_weight)
    query = _norm(operands.hidden, query_scale, operands.query_weight)
    dot = rounded(tl.sum(_terms(widen(key * query), stream)), A)

    match = rounded(tl.div_rn(dot, S.width**0.5), A)
    root = rounded(tl.sqrt_rn(tl.maximum(tl.abs(match), 1e-6)), A)
    # What is neither above nor below 0 is 0 or NaN, and stays so.
    gate = tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match))).to(A)
    return Scales(gate, _inverse_rms(_squares(gate * operands.value, stream), eps, S))


@triton.jit
def apply_scales(scales: Scales, value: tl.tensor, weight: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`gated` and `normed`, for any channels of the stream."""
    gated = scales.gate * value
    return gated, _norm(gated, scales.inverse_rms, weight)


@triton.jit
def _gate(
    key: AlignedView,
    value: AlignedView,
    hidden: AlignedView,
    key_weight: AlignedView,
    query_weight: AlignedView,
    conv_weight: AlignedView,
    gated: AlignedView,
    normed: AlignedView,
    eps: tl.float32,
    S: tl.constexpr,
) -> None:
    token, stream = program_share(S)
    row = Row(token, True)
    prefetch_stream(key, value, hidden, (key_weight, query_weight, conv_weight), token, stream, S)
    follow_previous_kernel(S)
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    weight = load_weight(conv_weight, stream)
    schedule_fence()
    results = apply_scales(find_scales(operands, stream, eps, S), operands.value, weight)
    store_row(gated, row, stream, results[0])
    store_row(normed, row, stream, results[1])


def stream_launcher(kernel: Any, channels: int, width: int) -> Launcher[RowSettings]:
    """For a kernel with a program for each stream of each token. Callers cache it: a kernel hashes slowly."""
    block = triton.next_power_of_2(width)
    warps = min(triton.next_power_of_2(triton.cdiv(width, 32 * _CHANNELS_PER_THREAD)), 16)
    settings = RowSettings(channels // width, width, block=block, vector=min(block, 4))
    return Launcher(kernel, settings, num_warps=warps)


@cache
def _launcher(channels: int, width: int) -> Launcher[RowSettings]:
    return stream_launcher(_gate, channels, width)


def ple_gate(
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    norm_key_w: Tensor,
    norm_query_w: Tensor,
    norm_conv_w: Tensor,
    eps: float,
    *,
    out: tuple[Tensor, Tensor],
) -> None:
    tokens, channels = key.shape
    launch = _launcher(channels, value.shape[1])
    tensors = key, value, hidden, norm_key_w, norm_query_w, norm_conv_w, *out
    launch((tokens * launch.settings.streams, 1, 1), tensors, eps)
