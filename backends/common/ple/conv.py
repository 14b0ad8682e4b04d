"""The convolution over rows that are in memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops.ple import Mode

from ..launch import AlignedView, View, follow_previous_kernel
from .rows import Channels, Row, TokenMap, load_row, program_share
from .walk import Batch, Outputs, Token, walk
from .walk_launch import describe, launch_walk


class Source(NamedTuple):
    inputs: Any
    residual: Any
    outer_residual: Any


@triton.jit
def _read(source: Source, token: tl.tensor, wanted: tl.tensor, row: Row, channels: Channels) -> Token:
    x = load_row(source.inputs, row, channels.in_row, channels.mask)
    if source.outer_residual is None:
        return Token(row, x, ())
    else:
        residual = load_row(source.residual, row, channels.in_row, channels.mask)
        return Token(row, x, (residual, load_row(source.outer_residual, row, channels.in_row, channels.mask)))


@triton.jit
def _conv(
    inputs: AlignedView,
    residual: AlignedView,
    outer_residual: AlignedView,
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
    walk(_read, Source(inputs, residual, outer_residual), batch, Outputs(residual, None), item, channels, S)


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
        _conv,
        describe(inputs.shape[1] or 1, conv_state, conv_weights, mode, dilation, spec_query_len),
        (inputs, residual, outer_residual),
        conv_state,
        conv_weights,
        state_indices,
        query_start_loc,
        num_accepted_tokens,
        has_initial_states,
        token_indices,
    )
