"""The gate and a "decode" step of the convolution, in one kernel."""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops.ple import history_length

from ..launch import PAST_L1, AlignedView, Launcher, View, follow_previous_kernel, multiprocessors
from ..ptx import schedule_fence
from .conv import Problem, Settings, walk_launcher
from .gate import apply_scales, find_scales, load_operands, load_weight, prefetch_stream
from .rows import Channels, TokenMap, channel_block, load_row, prefetch_run, program_share, row_of
from .tokens import Outputs, Token, finish
from .walk import NULL_SLOT, convolve, find_slot
from .window import load_history, load_taps, store_state

_SLICE = 512
_PREFETCHED_CHANNELS = tl.constexpr(2**19)
"""In all requests together. A larger batch keeps the memory busy by itself."""
_REGISTER_BYTES = 80 * 1024
"""What a program may hold of the state and the gate's six operands, for two to fit a multiprocessor."""


@triton.jit
def _prefetch_history(
    state: View,
    state_indices: View,
    request: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    channels: Channels,
    S: tl.constexpr,
) -> None:
    """The previous kernel may yet change the slot, which would only waste the prefetch."""
    COUNT: tl.constexpr = min(S.width, S.block)
    small = tl.num_programs(0) <= _PREFETCHED_CHANNELS // COUNT
    at = state_indices.ptr + request * state_indices.strides[0]
    slot = tl.load(at, small & (request < requests), other=NULL_SLOT, cache_modifier=PAST_L1)
    for entry in tl.static_range(S.history):
        start = state.ptr + slot * state.strides[0] + entry * state.strides[1] + channels.first
        prefetch_run(start, COUNT, (slot > NULL_SLOT) & (slot < slots))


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
    token, channels = program_share(S)
    stream = channel_block(channels.stream, 0, triton.next_power_of_2(S.width), S)
    prefetch_stream(key, value, hidden, (key_weight, query_weight, conv_weight), token, stream, S)
    prefetch_run(weights.ptr + stream.first * S.taps, S.width * S.taps, (token == 0) & S.packed_taps)
    _prefetch_history(state, state_indices, token, requests, slots, channels, S)
    follow_previous_kernel(S)

    slot = find_slot(state_indices, has_state, token, requests, slots)
    row = row_of(TokenMap(token_indices, rows), token, True)
    operands = load_operands(key, value, hidden, key_weight, query_weight, row, stream)
    own_value = load_row(value, row, channels.in_stream, channels.mask)
    own_hidden = load_row(hidden, row, channels.in_row, channels.mask)
    weight = load_weight(conv_weight, channels)
    if S.block < S.width:
        taps = load_taps(weights, channels, S)
    history = load_history(state, slot, channels, 0, S.history, S)
    schedule_fence()

    gated, normed = apply_scales(find_scales(operands, stream, eps, S), own_value, weight)
    if S.block >= S.width:  # Any sooner, their registers would leave room for only one program.
        taps = load_taps(weights, channels, S)
    series = history
    series += (normed.to(state.ptr.dtype.element_ty),)
    store_state(state, slot, channels, series[1:], S.history, S)
    y = tl.where(slot.live, convolve(series, taps, S), tl.zeros_like(normed))
    finish(Outputs(out, normed_out), Token(row, normed, (gated, own_hidden)), channels, y)


@cache
def _launchers(problem: Problem, state_bytes: int) -> tuple[Launcher[Settings], ...]:
    """One whose programs take a stream, and one whose programs take a slice; or none, if neither would do."""
    _, width, _, taps, dilation, _, _, innermost = problem
    history = history_length(taps, dilation)
    held_bytes = max(width, _SLICE) * (history * state_bytes + 12)
    if innermost != "channels" or held_bytes > _REGISTER_BYTES:
        return ()

    def launcher(block: int, vector: int) -> Launcher[Settings]:
        settings = Settings(*problem, history, 1, block=block, vector=min(vector, block))
        return walk_launcher(_gate_and_decode, settings, max(min(block, _SLICE) // (32 * vector), 1))

    whole = launcher(triton.next_power_of_2(width), 2)
    return whole, launcher(_SLICE, 4) if width > _SLICE else whole


def _in_place(gate: tuple[Any, ...]) -> bool:
    """A result may take an input's place only if each stream is read by one program."""
    key, _, hidden, _, _, _, out, normed_out = gate
    inputs = key.data_ptr(), hidden.data_ptr()
    return out.data_ptr() in inputs or (normed_out is not None and normed_out.data_ptr() in inputs)


def try_in_one_kernel(
    problem: Problem,
    rows: int,
    tokens: int,
    eps: float,
    gate: tuple[Any, ...],
    state: Tensor,
    batch: tuple[Any, ...],
) -> bool:
    """Returns False, and does nothing, if the problem does not suit.

    `gate` and `batch` are the tensors that `_gate_and_decode` takes before and after the state.
    """
    launchers = _launchers(problem, state.itemsize)
    if not launchers:
        return False
    (whole, sliced), state_indices = launchers, batch[1]
    streams = tokens * whole.settings.streams
    slices = streams * -(-whole.settings.width // _SLICE)
    # Each slice works out its stream's gate again. That is worth it while multiprocessors would be idle.
    spread = slices <= 2 * multiprocessors(state.device) and not _in_place(gate)
    tensors, requests, slots = (*gate, state.mT, *batch), state_indices.shape[0], state.shape[0]
    # One grid is empty. Warm-up must reach both.
    whole((0 if spread else streams, 1, 1), tensors, rows, requests, slots, eps)
    sliced((slices if spread else 0, 1, 1), tensors, rows, requests, slots, eps)
    return True
