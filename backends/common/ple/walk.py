"""The convolution: a program walks along one request's tokens, with a block of channels.

It keeps the latest inputs in registers, so each is read once. One program alone reads and writes any given
cell of the state, which lets the same launch update it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dispatch.ops import ple

from ..launch import AlignedView, View, follow_previous_kernel
from ..numbers import bounded
from ..search import find_request
from .gate import load_weight
from .ptx import narrow, silu, widen
from .rows import Channels, TokenMap, program_share
from .tokens import Outputs, Source, finish, read_token
from .window import Slot, load_history, load_taps, store_state

NULL_SLOT = tl.constexpr(ple.NULL_SLOT)


class Batch(NamedTuple):
    state: Any
    weights: Any
    state_indices: Any
    starts: Any
    accepted: Any
    has_state: Any
    tokens: Any
    requests: Any
    slots: Any


@triton.jit
def find_slot(
    state_indices: View, has_state: View | None, request: tl.tensor, requests: tl.tensor, slots: tl.tensor
) -> Slot:
    index = tl.load(
        state_indices.ptr + request * state_indices.strides[0], request < requests, other=NULL_SLOT
    )
    live = (index > NULL_SLOT) & (index < slots)
    remembers = live
    if has_state is not None:
        remembers &= tl.load(has_state.ptr + request * has_state.strides[0], request < requests, other=0)
    return Slot(index, live, remembers)


@triton.jit
def _start(batch: Batch, request: tl.tensor) -> tl.tensor:
    """The padding counts as request R, which ends with the tokens."""
    start = tl.load(
        batch.starts.ptr + request * batch.starts.strides[0], request <= batch.requests, batch.tokens
    )
    return bounded(start, batch.tokens)


@triton.jit
def convolve(series: tl.tuple, taps: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """y for the token that follows the first `S.history` entries of the series."""
    total = tl.zeros(taps[0].shape, tl.float32)
    for tap in tl.static_range(S.taps):
        total = tl.fma(widen(taps[tap]), widen(series[tap * S.dilation]), total)
    return narrow(silu(widen(narrow(total, taps[0].dtype))), taps[0].dtype)


@triton.jit
def _read_stride(
    source: Source, first: tl.tensor, stop: tl.tensor, channels: Channels, S: tl.constexpr
) -> tl.tuple:
    # Adding to a tuple would strip the names from the fields of its items.
    tokens: tl.tuple = ()
    for ahead in tl.static_range(S.stride):
        tokens += (first + ahead,)
    return [read_token(source, token, token < stop, channels) for token in tokens]


@triton.jit
def _advance(
    history: tl.tuple,
    tokens: tl.tuple,
    taps: tl.tuple,
    computed: tl.tensor,
    outputs: Outputs,
    channels: Channels,
    DTYPE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Finish the tokens, and return the history followed by their inputs."""
    series = history
    for ahead in tl.static_range(len(tokens)):
        series += (widen(tokens[ahead].input) if DTYPE.is_fp32() else tokens[ahead].input,)
        y = convolve(series[ahead:], taps, S)
        finish(outputs, tokens[ahead], channels, tl.where(computed, y, tl.zeros_like(y)))
    return series


@triton.jit
def _step(
    source: Source, batch: Batch, outputs: Outputs, request: tl.tensor, channels: Channels, S: tl.constexpr
) -> None:
    """A request of "decode" or "spec" is one stride. Its new state is its series less the oldest entry."""
    slot = find_slot(batch.state_indices, batch.has_state, request, batch.requests, batch.slots)
    if S.mode == "spec":
        listed = request < batch.requests
        accepted = tl.load(batch.accepted.ptr + request * batch.accepted.strides[0], listed, other=1)
        dropped = tl.minimum(tl.maximum(accepted, 1), S.drafts) - 1
        start, padding = _start(batch, request), _start(batch, batch.requests)
        stop, computed = tl.where(listed, _start(batch, request + 1), start), True
    else:
        start, stop, dropped, computed = request, request + 1, 0, slot.live
    taps = load_taps(batch.weights, channels, S)
    tokens = _read_stride(source, start, stop, channels, S)
    history = load_history(batch.state, slot, channels, dropped, S.history, S)
    series = _advance(history, tokens, taps, computed, outputs, channels, batch.state.ptr.dtype.element_ty, S)
    count = tl.where(stop > start, S.history - 1 + tl.minimum(stop - start, S.drafts), 0)
    store_state(batch.state, slot, channels, series[1:], count, S)

    if S.mode == "spec":  # The programs share out the padding.
        programs = tl.maximum(batch.requests, tl.cdiv(batch.tokens, S.drafts))
        for token in range(padding + request, batch.tokens, programs):
            idle = read_token(source, token, True, channels)
            finish(outputs, idle, channels, tl.zeros_like(idle.input))


@triton.jit
def _history_at(
    source: Source,
    batch: Batch,
    slot: Slot,
    channels: Channels,
    start: tl.tensor,
    token: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The entries before `token`: inputs as far back as `start`, and the state's before that."""
    stored = load_history(batch.state, slot, channels, token - start, S.history - (token - start), S)
    history: tl.tuple = ()
    for entry in tl.static_range(S.history):
        earlier = token - S.history + entry
        fresh = read_token(source, earlier, earlier >= start, channels).input
        history += (tl.where(earlier >= start, fresh.to(stored[entry].dtype), stored[entry]),)
    return history


@triton.jit
def _span(
    source: Source,
    batch: Batch,
    outputs: Outputs,
    span: tl.tensor,
    span_bits: tl.tensor,
    rounds: tl.tensor,
    channels: Channels,
    S: tl.constexpr,
) -> None:
    """A span of a request of "prefill". Only the first reaches back into the state, so it also writes it."""
    taps = load_taps(batch.weights, channels, S)
    request = find_request(batch.starts, batch.requests + 1, rounds, span, span_bits)
    start, end = _start(batch, request), _start(batch, request + 1)
    slot = find_slot(batch.state_indices, batch.has_state, request, batch.requests, batch.slots)
    before = span - request - (start >> span_bits)
    begin = start + (before << span_bits)
    stop = tl.minimum(begin + (1 << span_bits), end)
    if (begin >= start) & (begin < end):
        history = _history_at(source, batch, slot, channels, start, begin, S)
        if begin == start:
            last = _history_at(source, batch, slot, channels, start, end, S)
            store_state(batch.state, slot, channels, last, S.history, S)
        history = [widen(entry) for entry in history]
        for first in range(begin, stop, S.stride):
            tokens = _read_stride(source, first, stop, channels, S)
            history = _advance(history, tokens, taps, slot.live, outputs, channels, tl.float32, S)[S.stride :]


@triton.jit
def convolve_batch(
    inputs: AlignedView,
    residual: AlignedView,
    outer_residual: AlignedView,
    scales: View,
    norm_weight: AlignedView,
    inputs_copy: AlignedView,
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
    weight = None if scales is None else load_weight(norm_weight, channels)
    source = Source(TokenMap(token_indices, rows), inputs, residual, outer_residual, scales, weight)
    batch = Batch(state, weights, state_indices, starts, accepted, has_state, tokens, requests, slots)
    if S.mode == "prefill":
        _span(source, batch, Outputs(residual, inputs_copy), item, span_bits, rounds, channels, S)
    else:
        _step(source, batch, Outputs(residual, inputs_copy), item, channels, S)
