"""What the convolution reads and writes for one token, with or without the gate before it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import View
from .gate import Scales, apply_scales
from .rows import Channels, load_row, row_of, store_row


class Source(NamedTuple):
    """With `scales`, `inputs` is the gate's `value`, from which the input and the residual are rebuilt.

    Without them, a row is a single stream.
    """

    token_map: Any
    inputs: Any
    residual: Any
    outer_residual: Any
    scales: Any
    norm_weight: Any
    """Already loaded."""


class Token(NamedTuple):
    row: Any
    input: Any
    residuals: Any
    """Added to y in this order, with a rounding after each."""


class Outputs(NamedTuple):
    result: Any
    inputs: Any
    """Receives a copy of the inputs, unless it is None."""


@triton.jit
def store_scales(saved: View, token: tl.tensor, stream: tl.tensor, scales: Scales) -> None:
    """As one word of an int64 `[streams, tokens]`, so that they take one load."""
    gate = scales.gate.to(tl.uint16, bitcast=True).to(tl.int64)
    inverse_rms = scales.inverse_rms.to(tl.int32, bitcast=True).to(tl.int64)
    tl.store(saved.ptr + stream * saved.strides[0] + token, inverse_rms << 32 | gate)


@triton.jit
def _load_scales(
    saved: View, token: tl.tensor, stream: tl.tensor, wanted: tl.tensor, A: tl.constexpr
) -> Scales:
    word = tl.load(saved.ptr + stream * saved.strides[0] + token, wanted)
    return Scales(
        word.to(tl.int16).to(A, bitcast=True), (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    )


@triton.jit
def read_token(source: Source, token: tl.tensor, wanted: tl.tensor, channels: Channels) -> Token:
    row = row_of(source.token_map, token, wanted)
    x = load_row(source.inputs, row, channels.in_stream, channels.mask)
    residuals: tl.tuple = ()
    if source.scales is not None:
        scales = _load_scales(source.scales, token, channels.stream, wanted, x.dtype)
        gated, x = apply_scales(scales, x, source.norm_weight)
        residuals += (gated,)
    elif source.outer_residual is not None:
        residuals += (load_row(source.residual, row, channels.in_row, channels.mask),)
    if source.outer_residual is not None:
        residuals += (load_row(source.outer_residual, row, channels.in_row, channels.mask),)
    return Token(row, x, residuals)


@triton.jit
def finish(outputs: Outputs, token: Token, channels: Channels, y: tl.tensor) -> None:
    for term in tl.static_range(len(token.residuals)):
        y += token.residuals[term]
    store_row(outputs.result, token.row, channels, y)
    if outputs.inputs is not None:
        store_row(outputs.inputs, token.row, channels, token.input)
