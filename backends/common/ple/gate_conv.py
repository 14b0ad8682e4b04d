"""The gate and the convolution together, with neither `gated` nor `normed` passing through memory.

In "decode" one kernel does it all, if a stream's state fits in registers. Otherwise a first kernel saves the
scales of each stream of each token, from which the convolution rebuilds the inputs that it needs.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops.ple import Mode

from ..launch import AlignedView, Launcher, View, follow_previous_kernel
from ..ptx import schedule_fence
from .conv import describe, launch_walk
from .gate import find_scales, load_operands, stream_launcher
from .gate_decode import try_in_one_kernel
from .rows import RowSettings, TokenMap, program_share, row_of
from .tokens import store_scales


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
    schedule_fence()
    store_scales(scales, token, stream.stream, find_scales(operands, stream, eps, S))


@cache
def _scales_launcher(channels: int, width: int) -> Launcher[RowSettings]:
    return stream_launcher(_save_scales, channels, width)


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
    if mode == "decode":
        gate = key, value, hidden, norm_key_w, norm_query_w, norm_conv_w, out, normed_output
        batch = conv_weights, state_indices, has_initial_states, token_indices
        if try_in_one_kernel(problem, rows, tokens, eps, gate, conv_state, batch):
            return
    streams = problem[0]
    scales = key.new_empty(streams, tokens, dtype=torch.int64)
    save_scales = _scales_launcher(streams * width, width)
    tensors = key, value, hidden, norm_key_w, norm_query_w, token_indices, scales
    save_scales((tokens * streams, 1, 1), tensors, rows, eps)
    launch_walk(
        problem,
        (value, out, hidden, scales, norm_conv_w, normed_output),
        conv_state,
        conv_weights,
        state_indices,
        query_start_loc,
        num_accepted_tokens,
        has_initial_states,
        token_indices,
    )
