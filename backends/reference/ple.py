"""The PLE ops."""

import math
from typing import Any

import torch
from torch import Tensor

from dispatch.ops.ple import NULL_SLOT, Mode, history_length, request_count

from .indexing import arange, chunks, owners, put, take
from .numerics import rounded, unit_rms


def ple_ngram_ids(
    input_ids: Tensor,
    query_start_loc: Tensor,
    ngram_context: Tensor,
    layer_multipliers: Tensor,
    ngram_heads_vocab_sizes: Tensor,
    ngram_heads_offsets: Tensor,
    eos_token_id: int,
    heads_per_ngram: int,
    output: Tensor | None,
    *,
    out: Tensor,
) -> None:
    ids, context_length = input_ids.flatten().long(), ngram_context.shape[1]
    token, request = arange(len(ids), ids), owners(query_start_loc[:-1], len(ids))
    within_request = token - take(query_start_loc, request)
    mixed, cut = ids * layer_multipliers[0], request < 0
    for back in range(1, context_length + 1):
        context = take(ngram_context, request, context_length + within_request - back).long()
        earlier = torch.where(within_request >= back, take(ids, token - back), context)
        cut = cut | (earlier == eos_token_id)
        mixed = mixed ^ (earlier.masked_fill(cut, eos_token_id) * layer_multipliers[back])
        heads = slice((back - 1) * heads_per_ngram, back * heads_per_ngram)
        sizes = ngram_heads_vocab_sizes[heads].clamp(min=1)
        out[:, heads] = ngram_heads_offsets[heads] + mixed[:, None] % sizes


def ple_gate(
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    norm_key_w: Tensor,
    norm_query_w: Tensor,
    norm_conv_w: Tensor,
    eps: float,
    *,
    out: tuple[Tensor, Tensor],
) -> None:
    width = value.shape[1]

    def rnd(x: Tensor) -> Tensor:
        return rounded(x, key.dtype)

    def streams(x: Tensor) -> Tensor:
        return x.float().unflatten(-1, (-1, width))

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return rnd(unit_rms(x, eps) * (1 + streams(weight)))

    # A tensor, because torch turns division by a number into multiplication on a GPU.
    root = key.new_full((), math.sqrt(width), dtype=torch.float32)
    for rows in chunks(*key.shape):
        products = rnd(norm(streams(key[rows]), norm_key_w) * norm(streams(hidden[rows]), norm_query_w))
        match = rnd(rnd(products.sum(-1, keepdim=True)) / root)
        gate = rnd(torch.sigmoid(match.sign() * rnd(match.abs().clamp(min=1e-6).sqrt())))
        gated = rnd(gate * streams(value[rows]))
        out[0][rows], out[1][rows] = gated.flatten(1), norm(gated, norm_conv_w).flatten(1)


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
    query_start_loc: Tensor,
    num_accepted_tokens: Tensor,
    has_initial_states: Tensor | None,
    spec_query_len: int,
    token_indices: Tensor | None,
) -> None:
    x, state, spec = _rows(inputs, token_indices), conv_state.transpose(1, 2), mode == "spec"
    tokens, taps = len(x), conv_weights.shape[1]
    history = history_length(taps, dilation)

    requests = request_count(mode, tokens, state_indices, query_start_loc)
    starts = (
        arange(requests + 1, x)
        if mode == "decode"
        else query_start_loc[: requests + 1].long().clamp(0, tokens)
    )
    slots = state_indices[:requests].long()
    live = (slots > NULL_SLOT) & (slots < len(state))
    remembers = live if spec or has_initial_states is None else live & has_initial_states[:requests]
    dropped = num_accepted_tokens[:requests].clamp(1, spec_query_len) - 1 if spec else slots * 0

    def series(request: Tensor, place: Tensor) -> Tensor:
        """Entry `place` of each request's history followed by its inputs."""
        slot = torch.where(take(remembers, request), take(slots, request), -1)
        old = take(state, slot, take(dropped, request) + place)
        new = take(x, take(starts, request) + place - history)
        return torch.where((place < history)[..., None], old, new)

    y, owner = torch.empty_like(x), owners(starts, tokens)
    computed = take(torch.ones_like(live) if spec else live, owner)
    for rows in chunks(*x.shape):
        request = owner[rows]
        place = arange(rows, x) - take(starts, request)
        total = torch.zeros_like(x[rows], dtype=torch.float32)
        for tap in range(taps):
            total += conv_weights[:, tap].float() * series(request, place + tap * dilation)
        activated = torch.nn.functional.silu(rounded(total, x.dtype))
        y[rows] = torch.where(computed[rows, None], activated, 0)

    entry = arange(history + (spec_query_len - 1 if spec else 0), x)
    for part in chunks(requests, len(entry) * x.shape[1]):
        count = starts.diff()[part, None]
        place = entry + (torch.ones_like(count) if spec else count)
        kept = live[part, None] & (count > 0) & (place < history + count)
        put(state, (slots[part, None], entry), series(arange(part, x)[:, None], place), kept)

    if outer_residual is not None:
        y.add_(_rows(residual, token_indices)).add_(_rows(outer_residual, token_indices))
    _set_rows(residual, token_indices, y)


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
    token_indices: Tensor | None,
    output: Tensor | None,
    normed_output: Tensor | None,
    out: Tensor,
    **conv_options: Any,
) -> None:
    key, value, hidden = (_rows(tensor, token_indices) for tensor in (key, value, hidden))
    gated, normed = key.new_empty(key.shape), key.new_empty(key.shape)
    ple_gate(key, value, hidden, norm_key_w, norm_query_w, norm_conv_w, eps, out=(gated, normed))
    del key, value
    ple_conv(
        normed, gated, conv_state, conv_weights, state_indices, hidden, token_indices=None, **conv_options
    )
    _set_rows(out, token_indices, gated)
    if normed_output is not None:
        _set_rows(normed_output, token_indices, normed)


def _rows(tensor: Tensor, token_indices: Tensor | None) -> Tensor:
    return tensor if token_indices is None else take(tensor, token_indices)


def _set_rows(tensor: Tensor, token_indices: Tensor | None, values: Tensor) -> None:
    if token_indices is None:
        tensor.copy_(values)
        return
    for rows in chunks(*values.shape):
        put(tensor, (token_indices[rows],), values[rows])
