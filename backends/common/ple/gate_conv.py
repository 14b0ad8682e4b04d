"""The gate and the convolution together, with neither `gated` nor `normed` passing through memory.

In "decode" one kernel does it all. Otherwise a first kernel leaves two numbers for each stream of each token,
from which the convolution rebuilds its inputs for whichever channels and tokens it needs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops.ple import Mode, history_length

from ..launch import AlignedView, Launcher, View, follow_previous_kernel
from .gate import Scales, apply_scales, find_scales, load_operands, load_weight, stream_launcher
from .rows import TUNE, Channels, Row, TokenMap, channel_block, load_row, program_share, row_of
from .walk import (
    Batch,
    Outputs,
    Problem,
    Settings,
    Token,
    convolve,
    describe,
    find_slot,
    finish,
    launch_walk,
    walk,
)
from .window import load_history, load_taps, store_state


@dataclass(frozen=True)
class DecodeSettings(Settings):
    stream_block: int
    stream_vector: int


class Source(NamedTuple):
    value: Any
    hidden: Any
    scales: Any
    conv_weight: Any
    """Already loaded."""


@triton.jit
def _gate_and_decode(
    key: AlignedView,
    value: AlignedView,
    hidden: AlignedView,
    key_weight: AlignedView,
    query_weight: AlignedView,
    conv_weight: AlignedView,
    out: AlignedView,
    normed_out: AlignedView,
    state: AlignedView,
    weights: View,
    state_indices: View,
    has_state: View,
    token_indices: View,
    rows: tl.int32,
    requests: tl.int32,
    slots: tl.int64,
    eps: tl.float32,
    S: tl.constexpr,
) -> None:
    token, channels = program_share(S.block, S.vector, S)
    stream = channel_block(channels.stream, 0, S.stream_block, S.stream_vector, S)
    follow_previous_kernel(S)

    # Every load is under way before the gate's sums begin.
    slot = find_slot(state_indices, has_state, token, requests, slots)
    row = row_of(TokenMap(token_indices, rows), token, True)
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    own_value = load_row(value, row, channels.in_stream, channels.mask)
    own_hidden = load_row(hidden, row, channels.in_row, channels.mask)
    weight, taps = load_weight(conv_weight, channels), load_taps(weights, channels, S)
    history = load_history(state, slot, channels, 0, S.history, S)

    gated, normed = apply_scales(find_scales(operands, stream, eps, S), own_value, weight)
    series = history + (normed.to(state.ptr.dtype.element_ty),)
    store_state(state, slot, channels, series[1:], S.history, S)
    y = tl.where(slot.live, convolve(series, taps, S), tl.zeros_like(normed))
    finish(Outputs(out, normed_out), Token(row, normed, (gated, own_hidden)), channels, y)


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
    token, stream = program_share(S.stream_block, S.stream_vector, S)
    follow_previous_kernel(S)
    row = row_of(TokenMap(token_indices, rows), token, True)
    found = find_scales(
        load_operands(key, value, hidden, key_weight, query_weight, row, stream), stream, eps, S
    )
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
    item, channels = program_share(S.block, S.vector, S)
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


@cache
def _decode_launcher(problem: Problem) -> Launcher[DecodeSettings]:
    history, stream_block = (
        history_length(problem.taps, problem.dilation),
        triton.next_power_of_2(problem.width),
    )
    block, vector = (
        min(stream_block, TUNE.get("d_block", stream_block)),
        min(stream_block, TUNE.get("d_vec", 2)),
    )
    settings = DecodeSettings(
        *problem, history, block, vector, 1, stream_block, min(stream_block, TUNE.get("d_svec", vector))
    )
    return Launcher(
        _gate_and_decode,
        settings,
        num_warps=TUNE.get("d_warps", 8),
        enable_fp_fusion=False,
        **({"maxnreg": TUNE["d_regs"]} if "d_regs" in TUNE else {}),
    )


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
    if mode == "decode" and problem.innermost == "channels" and not TUNE.get("two"):
        decode = _decode_launcher(problem)
        batch = conv_state.mT, conv_weights, state_indices, has_initial_states, token_indices
        decode(
            (tokens * problem.streams * -(-width // decode.settings.block), 1, 1),
            (*operands, norm_conv_w, out, normed_output, *batch),
            rows,
            state_indices.shape[0],
            conv_state.shape[0],
            eps,
        )
        return
    scales = key.new_empty((problem.streams, tokens), dtype=torch.int64)
    save_scales = stream_launcher(_save_scales, problem.streams * width, width)
    save_scales((tokens * problem.streams, 1, 1), (*operands, token_indices, scales), rows, eps)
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
