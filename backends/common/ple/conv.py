"""Chooses how a convolution is divided among programs, and launches it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
from torch import Tensor

from dispatch.ops.ple import Mode, history_length, request_count

from ..launch import VECTOR_BYTES, Launcher, multiprocessors
from ..search import search_rounds
from .rows import RowSettings
from .walk import convolve_batch

_LONGEST_SPAN = 64
"""A span reads a history's worth of inputs again, so longer ones save work, but leave fewer programs."""
_PROGRAMS_PER_MULTIPROCESSOR = 32
_PREFILL_STRIDE = 8


@dataclass(frozen=True)
class Settings(RowSettings):
    mode: Mode
    taps: int
    dilation: int
    drafts: int
    """The most tokens of a request in "spec", and otherwise 1."""
    packed_taps: bool
    """Whether the weights are contiguous, and aligned in each stream."""
    innermost: str
    """The axis of the state whose stride is 1: "channels", "entries" or "neither"."""
    history: int
    stride: int
    """The tokens whose loads are in flight together."""


Problem = tuple[int, int, Mode, int, int, int, bool, str]
"""What a call fixes of the settings: those up to `innermost`. A plain tuple is the quickest key."""


def describe(
    width: int, state: Tensor, weights: Tensor, mode: Mode, dilation: int, spec_query_len: int
) -> Problem:
    channels, taps = weights.shape
    packed_taps = weights.stride() == (taps, 1) and (weights.data_ptr() | 2 * width) % VECTOR_BYTES == 0
    _, across, along = state.stride()
    innermost = "channels" if across == 1 else "entries" if along == 1 else "neither"
    drafts = spec_query_len if mode == "spec" else 1
    return channels // width, width, mode, taps, dilation, drafts, packed_taps, innermost


def walk_launcher(kernel: Any, settings: Settings, warps: int) -> Launcher[Settings]:
    # Fusing a product into a sum would skip a rounding that is part of the result.
    return Launcher(kernel, settings, num_warps=warps, enable_fp_fusion=False)


@cache
def _launcher(problem: Problem) -> Launcher[Settings]:
    _, width, mode, taps, dilation, drafts, _, innermost = problem
    history, stride = history_length(taps, dilation), _PREFILL_STRIDE if mode == "prefill" else drafts
    # A thread takes as many channels as its registers hold. "spec" gains more from having more threads.
    held = history + taps + stride
    vector = 1 if innermost != "channels" or held > 48 else 2 if mode == "spec" or held > 24 else 4
    warps = min(triton.next_power_of_2(triton.cdiv(width, 32 * vector)), 4)
    settings = Settings(*problem, history, stride, block=32 * warps * vector, vector=vector)
    return walk_launcher(convolve_batch, settings, warps)


def launch_walk(
    problem: Problem,
    rows: tuple[Any, ...],
    state: Tensor,
    weights: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor | None,
    num_accepted_tokens: Tensor | None,
    has_initial_states: Tensor | None,
    token_indices: Tensor | None,
) -> None:
    """`rows` are the tensors that `convolve_batch` takes before the state."""
    launch = _launcher(problem)
    settings, row_count = launch.settings, rows[0].shape[0]
    tokens = row_count if token_indices is None else token_indices.shape[0]
    requests = request_count(settings.mode, tokens, state_indices, query_start_loc)
    blocks = settings.streams * -(-settings.width // settings.block)
    span_bits = rounds = 0
    if settings.mode == "decode":
        items, query_start_loc, num_accepted_tokens = tokens, None, None
    elif settings.mode == "spec":
        items, has_initial_states = max(requests, -(-tokens // settings.drafts)), None
    else:
        share = tokens * blocks // (_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(state.device))
        # With spans no shorter than the history, only a request's first reads the state.
        span = max(min(share, _LONGEST_SPAN), settings.history, settings.stride)
        span_bits, rounds = (span - 1).bit_length(), search_rounds(requests + 1)
        items, num_accepted_tokens = (tokens >> span_bits) + requests + 1, None
    batch = state_indices, query_start_loc, num_accepted_tokens, has_initial_states, token_indices
    tensors = *rows, state.mT, weights, *batch
    launch((items * blocks, 1, 1), tensors, row_count, tokens, requests, state.shape[0], span_bits, rounds)


def ple_conv(
    inputs: Tensor,
    residual: Tensor,
    conv_state: Tensor,
    conv_weights: Tensor,
    state_indices: Tensor,
    outer_residual: Tensor | None,
    *,
    mode: Mode,
    dilation: int,
    query_start_loc: Tensor | None,
    num_accepted_tokens: Tensor | None,
    has_initial_states: Tensor | None,
    spec_query_len: int,
    token_indices: Tensor | None,
) -> None:
    if mode == "prefill" and inputs.data_ptr() == residual.data_ptr():
        inputs = inputs.clone()  # A span reads the last inputs of the one before it.
    launch_walk(
        describe(inputs.shape[1] or 1, conv_state, conv_weights, mode, dilation, spec_query_len),
        (inputs, residual, outer_residual, None, None, None),
        conv_state,
        conv_weights,
        state_indices,
        query_start_loc,
        num_accepted_tokens,
        has_initial_states,
        token_indices,
    )
