"""Workloads of Qwen4Exp's PLE."""

from typing import Any

import torch

from ...arguments import BF16, INT32
from ...ops.ple import history_length
from .._workload import Call, K, table
from ._tensors import even_starts, normal

VOCABULARY, EOS = 248_320, 7
NGRAM_CONTEXT, HEADS_PER_NGRAM, HEAD_SIZE = 2, 8, 20_000_003
WIDTH, STREAMS = 2560, 4
CHANNELS = STREAMS * WIDTH
TAPS, DILATION = 4, 3
_ROW_BYTES, _VALUE_BYTES = CHANNELS * BF16.itemsize, WIDTH * BF16.itemsize


def ple_ngram_ids(requests: int, query_len: int) -> Call:
    ids = torch.randint(VOCABULARY, (requests * query_len,), dtype=INT32)
    context = torch.randint(VOCABULARY, (requests, NGRAM_CONTEXT), dtype=INT32)
    multipliers = 2 * torch.randint(2**43, (NGRAM_CONTEXT + 1,)) + 1
    sizes = HEAD_SIZE + 2 * torch.arange(NGRAM_CONTEXT * HEADS_PER_NGRAM)
    hashing = multipliers, sizes, sizes.cumsum(0) - sizes, EOS, HEADS_PER_NGRAM
    return Call(
        (ids, even_starts(requests, query_len), context, *hashing), bytes=ids.nbytes + len(ids) * sizes.nbytes
    )


def ple_gate(tokens: int) -> Call:
    key, value = normal(tokens, CHANNELS + WIDTH).split([CHANNELS, WIDTH], 1)
    return Call(
        (key, value, normal(tokens, CHANNELS), *normal(3, CHANNELS), 1e-6),
        bytes=tokens * (4 * _ROW_BYTES + _VALUE_BYTES),
    )


def ple_conv(mode: str, requests: int, query_len: int, window_last: bool = False) -> Call:
    """The state has its channels innermost, unless `window_last`."""
    inputs, residual, outer_residual = normal(3, requests * query_len, CHANNELS)
    state = _state(mode, requests, query_len, window_last)
    return Call(
        (inputs, residual, *state.args, outer_residual), state.kwargs, bytes=4 * inputs.nbytes + state.bytes
    )


def ple_gate_conv(mode: str, requests: int, query_len: int) -> Call:
    tokens, state = requests * query_len, _state(mode, requests, query_len, window_last=False)
    moved = tokens * (3 * _ROW_BYTES + _VALUE_BYTES) + state.bytes
    return Call((*ple_gate(tokens).args, *state.args), state.kwargs, bytes=moved)


def _state(mode: str, requests: int, query_len: int, window_last: bool) -> Call:
    """The arguments and the traffic that the two convolutions share."""
    history, spec_query_len = history_length(TAPS, DILATION), query_len if mode == "spec" else 1
    window, slots = history + spec_query_len - 1, requests + 1
    pool = normal(slots, CHANNELS, window) if window_last else normal(slots, window, CHANNELS).mT
    options: dict[str, Any] = {
        "mode": mode,
        "dilation": DILATION,
        "query_start_loc": even_starts(requests, query_len),
        "num_accepted_tokens": torch.randint(query_len, (requests,), dtype=INT32) + 1,
        "has_initial_states": torch.ones(requests, dtype=torch.bool),
        "spec_query_len": spec_query_len,
    }
    arguments = pool, normal(CHANNELS, TAPS) / 8, torch.randperm(requests, dtype=INT32) + 1
    return Call(arguments, options, bytes=requests * (history + window) * _ROW_BYTES)


_STEPS = [("decode", 1, 1), ("decode", 32, 1), ("decode", 256, 1), ("spec", 64, 4), ("prefill", 4, 2 * K)]

SMALL = [
    *table(ple_ngram_ids, [(4, 256)]),
    *table(ple_gate, [(32,)]),
    *table(ple_conv, [("decode", 8, 1), ("prefill", 2, 32)]),
    *table(ple_gate_conv, [("spec", 8, 4)]),
]
PRODUCTION = [
    *table(ple_ngram_ids, [(1, 1), (256, 1), (4, 2 * K)]),
    *table(ple_gate, [(1,), (32,), (256,), (8 * K,)]),
    *table(ple_conv, _STEPS),
    *table(ple_conv, [("decode", 32, 1), ("spec", 64, 4)], window_last=True),
    *table(ple_gate_conv, _STEPS),
]
