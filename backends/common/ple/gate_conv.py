"""The gate and the convolution together, with neither `gated` nor `normed` passing through memory.

In "decode" one kernel does it all, if a stream's state fits in registers. Otherwise a first kernel saves the
scales of each stream of each token, from which the convolution rebuilds the inputs that it needs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops.ple import Mode

from ..launch import AlignedView, View, follow_previous_kernel
from .gate import (
    Scales,
    apply_scales,
    find_scales,
    load_operands,
    load_weight,
    stream_launcher,
)
from .gate_decode import try_in_one_kernel
from .ptx import start_loads
from .rows import Channels, Row, TokenMap, load_row, program_share, row_of
from .walk import Batch, Outputs, Token, walk
from .walk_launch import describe, launch_walk


class Source(NamedTuple):
    value: Any
    hidden: Any
    scales: Any
    conv_weight: Any
    """Already loaded."""


@triton.jit
def _save_scales(
    key: AlignedView,
    value: AlignedView,
    hidden: AlignedView,
    key_weight: AlignedView,
    query_weight: AlignedView,
    token_indices: View,
    scales: View,
    rows: tl.int32,
    eps: tl.float32,
    S: tl.constexpr,
) -> None:
    token, stream = program_share(S)
    follow_previous_kernel(S)
    row = row_of(TokenMap(token_indices, rows), token, True)
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    start_loads()
    found = find_scales(operands, stream, eps, S)
    # One word, so that the convolution needs one load for it.
    gate = found.gate.to(tl.uint16, bitcast=True).to(tl.int64)
    inverse_rms = found.inverse_rms.to(tl.int32, bitcast=True).to(tl.int64)
    tl.store(scales.ptr + stream.stream * scales.strides[0] + token, inverse_rms << 32 | gate)


@triton.jit
def _rebuild(source: Source, token: tl.tensor, wanted: tl.tensor, row: Row, channels: Channels) -> Token:
    saved = tl.load(source.scales.ptr + channels.stream * source.scales.strides[0] + token, wanted)
    value = load_row(source.value, row, channels.in_stream, channels.mask)
    hidden = load_row(source.hidden, row, channels.in_row, channels.mask)
    gate = saved.to(tl.int16).to(value.dtype, bitcast=True)
    inverse_rms = (saved >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    gated, normed = apply_scales(Scales(gate, inverse_rms), value, source.conv_weight)
    return Token(row, normed, (gated, hidden))


@triton.jit
def _conv_from_scales(
    value: AlignedView,
    hidden: AlignedView,
    scales: View,
    conv_weight: AlignedView,
    out: AlignedView,
    normed_out: AlignedView,
    state: AlignedView,
    weights: View,
    state_indices: View,
    starts: View,
    accepted: View,
    has_state: View,
    token_indices: View,
    rows: tl.int32,
    tokens: tl.int32,
    requests: tl.int32,
    slots: tl.int64,
    span_bits: tl.int32,
    rounds: tl.int32,
    S: tl.constexpr,
) -> None:
    item, channels = program_share(S)
    follow_previous_kernel(S)
    batch = Batch(
        state,
        weights,
        state_indices,
        starts,
        accepted,
        has_state,
        TokenMap(token_indices, rows),
        tokens,
        requests,
        slots,
        span_bits,
        rounds,
    )
    source = Source(value, hidden, scales, load_weight(conv_weight, channels))
    walk(_rebuild, source, batch, Outputs(out, normed_out), item, channels, S)


def ple_gate_conv(
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    norm_key_w: Tensor,
    norm_query_w: Tensor,
    norm_conv_w: Tensor,
    eps: float,
    conv_state: Tensor,
    conv_weights: Tensor,
    state_indices: Tensor,
    *,
    mode: Mode,
    dilation: int,
    query_start_loc: Tensor | None,
    num_accepted_tokens: Tensor | None,
    has_initial_states: Tensor | None,
    spec_query_len: int,
    token_indices: Tensor | None,
    output: Tensor | None,
    normed_output: Tensor | None,
    out: Tensor,
) -> None:
    rows, width = value.shape
    tokens = rows if token_indices is None else token_indices.shape[0]
    problem = describe(width, conv_state, conv_weights, mode, dilation, spec_query_len)
    operands = key, value, hidden, norm_key_w, norm_query_w
    batch = conv_state, conv_weights, state_indices, has_initial_states, token_indices
    if try_in_one_kernel(problem, tokens, (*operands, norm_conv_w), eps, out, normed_output, *batch):
        return
    streams = key.shape[1] // width
    scales = key.new_empty((streams, tokens), dtype=torch.int64)
    save_scales = stream_launcher(_save_scales, streams * width, width)
    save_scales((tokens * streams, 1, 1), (*operands, token_indices, scales), rows, eps)
    launch_walk(
        _conv_from_scales,
        problem,
        (value, hidden, scales, norm_conv_w, out, normed_output),
        conv_state,
        conv_weights,
        state_indices,
        query_start_loc,
        num_accepted_tokens,
        has_initial_states,
        token_indices,
    )
