"""Hashes each token with those before it."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..launch import KernelSettings, Launcher, View, follow_previous_kernel
from ..search import PROBES, find_requests, search_rounds

_IDS_PER_PROGRAM = 128
"""One for each thread, because a 64-bit remainder is a long chain of instructions."""


@dataclass(frozen=True)
class Settings(KernelSettings):
    context_length: int
    heads_per_ngram: int
    head_block: int
    token_block: int


@triton.jit
def _hash_ngrams(
    ids: View,
    starts: View,
    context: View,
    multipliers: View,
    sizes: View,
    offsets: View,
    out: View,
    tokens: tl.int32,
    requests: tl.int32,
    rounds: tl.int32,
    eos: tl.int64,
    S: tl.constexpr,
) -> None:
    token = tl.program_id(0) * S.token_block + tl.arange(0, S.token_block)
    head = tl.arange(0, S.head_block)[None, :]
    is_token, is_head = token[:, None] < tokens, head < S.context_length * S.heads_per_ngram
    follow_previous_kernel(S)

    # Start every load that need not wait for the search.
    size = tl.load(sizes.ptr + head * sizes.strides[0], is_head, other=1)
    offset = tl.load(offsets.ptr + head * offsets.strides[0], is_head)
    recent: tl.tuple = ()
    factors: tl.tuple = ()
    for back in tl.static_range(S.context_length + 1):
        at = token[:, None] - back
        recent += (tl.load(ids.ptr + at * ids.strides[0], is_token & (at >= 0)),)
        factors += (tl.load(multipliers.ptr + back * multipliers.strides[0]),)

    request = find_requests(starts, requests, rounds, token)[:, None]
    place = token[:, None] - tl.load(starts.ptr + request * starts.strides[0], request > 0, other=0)

    mixed = tl.broadcast_to(recent[0].to(tl.int64) * factors[0], (S.token_block, S.head_block))
    cut = requests == 0
    for back in tl.static_range(1, S.context_length + 1):
        column = S.context_length + place - back
        in_context = is_token & (column >= 0) & (column < S.context_length) & (requests > 0)
        older = tl.load(context.ptr + request * context.strides[0] + column * context.strides[1], in_context)
        earlier = tl.where(in_context, older.to(tl.int64), recent[back].to(tl.int64))
        cut = cut | (earlier == eos)
        term = tl.where(cut, eos, earlier) * factors[back]
        mixed ^= tl.where(head >= (back - 1) * S.heads_per_ngram, term, 0)

    # For negative x, floor_mod(x, m) is m - 1 - (~x mod m).
    size = tl.maximum(size.to(tl.int64), 1)
    rest = ((mixed ^ mixed >> 63).to(tl.uint64) % size.to(tl.uint64)).to(tl.int64)
    hashed = offset + tl.where(mixed < 0, size - 1 - rest, rest)
    tl.store(out.ptr + token[:, None] * out.strides[0] + head * out.strides[1], hashed, is_token & is_head)


@cache
def _launcher(context_length: int, heads_per_ngram: int) -> Launcher[Settings]:
    head_block = triton.next_power_of_2(context_length * heads_per_ngram)
    token_block = max(1, _IDS_PER_PROGRAM // max(head_block, PROBES.value))
    settings = Settings(context_length, heads_per_ngram, head_block, token_block)
    return Launcher(_hash_ngrams, settings, num_warps=4)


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
    launch = _launcher(ngram_context.shape[1], heads_per_ngram)
    tokens, requests = out.shape[0], query_start_loc.shape[0] - 1
    tables = layer_multipliers, ngram_heads_vocab_sizes, ngram_heads_offsets
    launch(
        (-(-tokens // launch.settings.token_block), 1, 1),
        (input_ids.flatten(), query_start_loc, ngram_context, *tables, out),
        tokens,
        requests,
        search_rounds(requests),
        eos_token_id,
    )
