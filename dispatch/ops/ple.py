"""Qwen4Exp's PLE: hash recent token ids, gate their embedding by the hidden state, and convolve over time.

Sizes: T tokens, R requests, S streams of width H, C = S * H channels, K taps.
"""

import math
from typing import Annotated, Literal

import torch
from torch import Tensor

from .._declaration import declare
from ..arguments import (
    BF16,
    FP16,
    FP32,
    INT64,
    ArgumentError,
    Limit,
    indices,
    reads,
    within,
    writes,
)
from ._ragged import has_first_start
from ._values import require_distinct, require_starts, require_values

NULL_SLOT = 0

Mode = Literal["decode", "spec", "prefill"]
Positive = Annotated[int, within(1)]
Epsilon = Annotated[float, within(0, math.inf)]
Vector = Annotated[Tensor, indices("_")]
Flags = Annotated[Tensor, reads("_", torch.bool, any_strides=True)]
PerHead = Annotated[Tensor, indices("n * heads_per_ngram")]
Streams = Annotated[Tensor, reads("rows, C", BF16, FP16)]
Value = Annotated[Tensor, reads("rows, H", "key")]
Hidden = Annotated[Tensor, reads("rows, C", "key")]
NormWeight = Annotated[Tensor, reads("C", "key", FP32)]
StreamsOut = Annotated[Tensor, writes("rows, C", "key")]
Slots = Annotated[Tensor, indices("listed")]

# A program unrolls a context or a window, and holds all of a token's heads or of a stream.
_NGRAM_LIMITS = (
    Limit("input_ids", "input_ids.numel()"),
    Limit("ngram_context", "n", 64),
    Limit("heads_per_ngram", "n * heads_per_ngram", 4096),
)
_GATE_LIMITS = Limit("value", "H", 2**16), Limit("key", "rows * C // H")
_CONV_LIMITS = (
    Limit("conv_state", "(K - 1) * dilation + (spec_query_len - 1) * (mode == 'spec')", 128),
    Limit("conv_weights", "C * K"),
)
# The launch grid has, for each token and request, up to a program for each stream and each 128 channels.
_CONV_GRID = Limit("inputs", "(rows + listed) * (C // 128 + 1)")
_GATE_CONV_GRID = Limit("key", "(rows + listed) * (C // 128 + C // H)")


def history_length(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation


def request_count(mode: Mode, tokens: int, state_indices: Tensor, query_start_loc: Tensor | None) -> int:
    """R for the convolution. Either vector may be longer than the batch."""
    bound = tokens if mode == "decode" or query_start_loc is None else query_start_loc.shape[0] - 1
    return min(state_indices.shape[0], bound)


def _has_context(n: int) -> None:
    if n < 1:
        raise ArgumentError("ngram_context has no columns, but must hold at least one earlier token")


def _whole_streams(C: int, H: int) -> None:
    if H < 1 or C < 1 or C % H:
        raise ArgumentError(f"key is {C} wide, but must be a positive multiple of the width of value ({H})")


def _state_window(window: int, K: int, mode: Mode, dilation: int, spec_query_len: int) -> None:
    if K < 1:
        raise ArgumentError("conv_weights has no columns, but must have at least one tap")
    needed = history_length(K, dilation) + (spec_query_len - 1 if mode == "spec" else 0)
    if window < needed:
        raise ArgumentError(f"conv_state has a window of {window}, but this call needs at least {needed}")


def _conv_batch(
    rows: int,
    listed: int,
    state_indices: Tensor,
    mode: Mode,
    query_start_loc: Tensor | None,
    num_accepted_tokens: Tensor | None,
    has_initial_states: Tensor | None,
    token_indices: Tensor | None,
) -> None:
    if mode == "spec":
        name, vector = "num_accepted_tokens", num_accepted_tokens
    else:
        name, vector = "has_initial_states", has_initial_states
    if mode != "decode":
        if query_start_loc is None or vector is None:
            missing = "query_start_loc" if query_start_loc is None else name
            raise ArgumentError(f"{missing} is None, but mode {mode!r} needs it")
        has_first_start(query_start_loc.shape[0])
    tokens = rows if token_indices is None else token_indices.shape[0]
    if tokens > rows:
        raise ArgumentError(f"token_indices has {tokens} entries, but there are only {rows} rows")
    if vector is None or vector.shape[0] >= listed:  # There are never more requests than that.
        return
    requests = request_count(mode, tokens, state_indices, query_start_loc)
    if vector.shape[0] < requests:
        raise ArgumentError(f"{name} has shape {list(vector.shape)}, but must have [at least {requests}]")


def _mapped_output(token_indices: Tensor | None, output: Tensor | None) -> None:
    if token_indices is not None and output is None:
        raise ArgumentError("output is None, but token_indices needs it: only the listed rows are written")


def _ngram_values(input_ids: Tensor, query_start_loc: Tensor, ngram_heads_vocab_sizes: Tensor) -> None:
    require_starts("query_start_loc", query_start_loc, input_ids.numel())
    require_values("ngram_heads_vocab_sizes", ngram_heads_vocab_sizes, 1, None)


def _conv_values(
    inputs: Tensor,
    conv_state: Tensor,
    state_indices: Tensor,
    mode: Mode,
    query_start_loc: Tensor,
    spec_query_len: int,
    token_indices: Tensor | None,
) -> None:
    tokens = len(inputs if token_indices is None else token_indices)
    slots = state_indices[: request_count(mode, tokens, state_indices, query_start_loc)]
    live = (slots > NULL_SLOT) & (slots < len(conv_state))
    if token_indices is not None:
        require_values("token_indices", token_indices, 0, len(inputs) - 1)
        require_distinct("token_indices", token_indices, token_indices >= 0)
    if mode != "decode":
        starts = query_start_loc[: len(slots) + 1]
        require_starts("query_start_loc", starts, tokens)
        require_values("query_start_loc.diff()", starts.diff(), 0, spec_query_len if mode == "spec" else None)
        live &= starts.diff() > 0
    require_distinct("state_indices", slots, live)


def _gate_conv_values(
    key: Tensor,
    conv_state: Tensor,
    state_indices: Tensor,
    mode: Mode,
    query_start_loc: Tensor,
    spec_query_len: int,
    token_indices: Tensor | None,
) -> None:
    _conv_values(key, conv_state, state_indices, mode, query_start_loc, spec_query_len, token_indices)


@declare(has_first_start, _has_context, *_NGRAM_LIMITS, values=_ngram_values)
def ple_ngram_ids(
    input_ids: Annotated[Tensor, indices("...")],
    query_start_loc: Annotated[Tensor, indices("starts")],
    ngram_context: Annotated[Tensor, indices(">= starts - 1, n")],
    layer_multipliers: Annotated[Tensor, indices("n + 1")],
    ngram_heads_vocab_sizes: PerHead,
    ngram_heads_offsets: PerHead,
    eos_token_id: Annotated[int, within(-(2**63), 2**63 - 1)],
    heads_per_ngram: Positive,
    output: Annotated[Tensor, writes("input_ids.numel(), n * heads_per_ngram", INT64, any_strides=True)]
    | None = None,
) -> Tensor:
    """Hash each token with those before it into embedding rows, as int64 `[T, n * heads_per_ngram]`.

    Head g takes `g // heads_per_ngram + 2` tokens, running back into the request's `ngram_context` (oldest
    first). Tokens before an earlier EOS count as EOS. The id is the head's offset plus the XOR of
    `token * multiplier` (wrapping in 64 bits), modulo the head's size. Padding tokens continue the last
    request. `output` is filled and returned if given.
    """
    if output is not None:
        return output
    return input_ids.new_empty(input_ids.numel(), ngram_context.shape[1] * heads_per_ngram, dtype=INT64)


@declare(_whole_streams, *_GATE_LIMITS)
def ple_gate(
    key: Streams,
    value: Value,
    hidden: Hidden,
    norm_key_w: NormWeight,
    norm_query_w: NormWeight,
    norm_conv_w: NormWeight,
    eps: Epsilon,
) -> tuple[Tensor, Tensor]:
    """Gate `value`, for each stream, by how well the normalised `key` matches the normalised `hidden`.

    With d their dot product over `sqrt(H)`, `gated = sigmoid(sign(d) * sqrt(|d|)) * value`, and `normed` is
    its RMS norm. The three weights are zero-centred. Returns `(gated, normed)`, each `[rows, C]`.
    """
    rows, channels = key.shape
    return key.new_empty(rows, channels), key.new_empty(rows, channels)


@declare(_state_window, _conv_batch, *_CONV_LIMITS, _CONV_GRID, values=_conv_values)
def ple_conv(
    inputs: Streams,
    residual: Annotated[Tensor, writes("rows, C", "inputs")],
    conv_state: Annotated[Tensor, writes("_, C, window", "inputs", FP32, any_strides=True)],
    conv_weights: Annotated[Tensor, reads("C, K", "inputs", any_strides=True)],
    state_indices: Slots,
    outer_residual: Annotated[Tensor, reads("rows, C", "inputs")] | None,
    *,
    mode: Mode,
    dilation: Positive,
    query_start_loc: Vector | None = None,
    num_accepted_tokens: Vector | None = None,
    has_initial_states: Flags | None = None,
    spec_query_len: Positive = 1,
    token_indices: Vector | None = None,
) -> None:
    """Run a causal, dilated, depthwise convolution with SiLU over each request, and update its state.

    With y the result, `residual` becomes `outer_residual + (residual + y)`, or y without `outer_residual`.
    `conv_state[slot]` holds the `(K - 1) * dilation` latest inputs, oldest first. Slot 0, or one outside the
    pool, is null: never read or written. y is 0 for padding tokens and, but in "spec", for a null slot.

    In "decode", token r is request r. "prefill" needs `query_start_loc` and `has_initial_states`. "spec"
    needs `query_start_loc`, `num_accepted_tokens` of the last step, and `spec_query_len - 1` more state
    entries. With `token_indices`, token t is row `token_indices[t]`, and other rows stay untouched.
    """


@declare(
    _whole_streams,
    _state_window,
    _conv_batch,
    _mapped_output,
    *_GATE_LIMITS,
    *_CONV_LIMITS,
    _GATE_CONV_GRID,
    values=_gate_conv_values,
)
def ple_gate_conv(
    key: Streams,
    value: Value,
    hidden: Hidden,
    norm_key_w: NormWeight,
    norm_query_w: NormWeight,
    norm_conv_w: NormWeight,
    eps: Epsilon,
    conv_state: Annotated[Tensor, writes("_, C, window", "key", FP32, any_strides=True)],
    conv_weights: Annotated[Tensor, reads("C, K", "key", any_strides=True)],
    state_indices: Slots,
    *,
    mode: Mode,
    dilation: Positive,
    query_start_loc: Vector | None = None,
    num_accepted_tokens: Vector | None = None,
    has_initial_states: Flags | None = None,
    spec_query_len: Positive = 1,
    token_indices: Vector | None = None,
    output: StreamsOut | None = None,
    normed_output: StreamsOut | None = None,
) -> Tensor:
    """`gated, normed = ple_gate(...)`, then `ple_conv(normed, gated, ..., hidden)`. Returns `gated`.

    `output` is filled and returned if given, and `normed_output` receives the convolution's input.
    `token_indices` needs `output` and touches only the listed rows, so a mixed batch is one call per mode.
    """
    return key.new_empty(*key.shape) if output is None else output
