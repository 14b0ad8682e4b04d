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

from ..launch import AlignedView, Launcher, View, follow_previous_kernel, multiprocessors
from .gate import (
    Scales,
    apply_scales,
    find_scales,
    load_operands,
    load_weight,
    prefetch_stream,
    stream_launcher,
)
from .ptx import start_loads
from .rows import TUNE, Channels, Row, TokenMap, channel_block, load_row, prefetch_run, program_share, row_of
from .walk import Batch, Outputs, Token, convolve, find_slot, finish, walk
from .walk_launch import Problem, Settings, describe, launch_walk, walk_launcher
from .window import load_history, load_taps, store_state

_SLICE = 512
_REGISTER_BYTES = 80 * 1024
"""What a program may hold of the state and the gate's six operands, for two to fit a multiprocessor."""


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
    if S.x & 1:
        prefetch_stream(key, value, hidden, (key_weight, query_weight, conv_weight), token, stream, S)
    if S.x & 2:
        prefetch_run(weights.ptr + stream.first * S.taps, S.width * S.taps, token == 0)
    if S.x & 4:
        early = tl.load(
            state_indices.ptr + token * state_indices.strides[0],
            token < requests,
            other=0,
            cache_modifier=".cg",
        )
        for entry in tl.static_range(S.history):
            prefetch_run(
                state.ptr + early * state.strides[0] + entry * state.strides[1] + channels.first,
                min(S.width, S.block),
                (early > 0) & (early < slots) & (tl.num_programs(0) <= 264),
            )
    follow_previous_kernel(S)

    slot = find_slot(state_indices, has_state, token, requests, slots)
    row = row_of(TokenMap(token_indices, rows), token, True)
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    own_value = load_row(value, row, channels.in_stream, channels.mask)
    own_hidden = load_row(hidden, row, channels.in_row, channels.mask)
    weight = load_weight(conv_weight, channels)
    if S.block < S.stream_block:
        taps = load_taps(weights, channels, S)
    history = load_history(state, slot, channels, 0, S.history, S)
    start_loads()

    gated, normed = apply_scales(find_scales(operands, stream, eps, S), own_value, weight)
    if S.block == S.stream_block:  # Any sooner, their registers would leave room for only one program.
        taps = load_taps(weights, channels, S)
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
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    start_loads()
    found = find_scales(operands, stream, eps, S)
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
def _decode_launchers(problem: Problem, state_bytes: int) -> tuple[Launcher[DecodeSettings], ...]:
    """One whose programs take a stream, and one whose programs take a slice; or none, if neither would do."""
    _, width, mode, taps, dilation, _, _, innermost = problem
    history, stream_block = history_length(taps, dilation), triton.next_power_of_2(width)
    held_bytes = max(width, _SLICE) * (history * state_bytes + 12)
    if mode != "decode" or innermost != "channels" or held_bytes > _REGISTER_BYTES:
        return ()

    def launcher(block: int, vector: int) -> Launcher[DecodeSettings]:
        vector = min(vector, block)
        settings = DecodeSettings(
            *problem, history, 1, block, vector, stream_block, vector, x=TUNE.get("dx", 0)
        )
        return walk_launcher(_gate_and_decode, settings, max(min(block, _SLICE) // (32 * vector), 1))

    whole = launcher(stream_block, 2)
    return whole, launcher(_SLICE, TUNE.get("svec", 4)) if width > _SLICE else whole


def _overwrites(inputs: tuple[Tensor, ...], *outputs: Tensor | None) -> bool:
    """Whether a result goes in an input's place, which is safe only if one program reads each stream."""
    return any(out is not None and out.data_ptr() in map(Tensor.data_ptr, inputs) for out in outputs)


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
    streams, operands = problem[0], (key, value, hidden, norm_key_w, norm_query_w)
    if launchers := _decode_launchers(problem, conv_state.itemsize):
        whole, sliced = launchers
        batch = conv_state.mT, conv_weights, state_indices, has_initial_states, token_indices
        tensors = *operands, norm_conv_w, out, normed_output, *batch
        scalars = rows, state_indices.shape[0], conv_state.shape[0], eps
        # Each slice works out its stream's gate again. That is worth it while multiprocessors would be idle.
        slices = tokens * streams * -(-width // _SLICE)
        spread = slices <= 2 * multiprocessors(key.device) and not _overwrites(
            operands, output, normed_output
        )
        whole((0 if spread else tokens * streams, 1, 1), tensors, *scalars)
        sliced((slices if spread else 0, 1, 1), tensors, *scalars)
        return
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
