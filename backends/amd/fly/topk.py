"""The block top-k, with one wave for each row and no LDS.

Lane i holds the row's i-th best block so far. Blocks are offered from the last to the first, and only a
strictly better key displaces one, so equal scores put the larger id first. A lower bound on the k-th best key
of each chunk keeps all but a few more than k blocks from being offered at all.
"""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr.typing import T
from torch import Tensor

from dispatch.ops import minimax_m3

from .blocks import block_count, request_length, visible_tokens
from .integers import greatest, least, quotient
from .launch import Launcher
from .memory import View, address_of, buffer, load_clamped, load_from, store
from .wave import LANES, ballot, count_bits, highest_lane, of_lane, of_previous_lane

_STRIPS = 16
_CHUNK = _STRIPS * LANES
_SIGN = 2**31
_NO_BLOCK = 0
"""A key below that of -inf."""

Ranking = tuple[fx.Uint32, fx.Int32]
"""Each lane's key and block id."""


def _key(score: fx.Float32) -> fx.Uint32:
    """Unsigned, and in the order of the scores. NaN counts as -inf."""
    bits = (score == score).select(score, fx.Float32(float("-inf"))).bitcast(fx.Int32)
    return fx.Uint32(bits ^ (bits >> 31 | -_SIGN))


def _load_chunk(row: fx.Int64, first: fx.Int32, count: fx.Int32) -> list[fx.Float32]:
    """Columns from `count` on are not read, and neither is a chunk before the first."""
    scores = buffer(row + fx.Int64(first) * 4, (first >= 0).select(least(count - first, _CHUNK) * 4, 0))
    lane = fx.thread_idx.x
    return [fx.Float32(load_from(scores, T.f32, (strip * LANES + lane) * 4)) for strip in range(_STRIPS)]


def _bar_for(keys: list[fx.Uint32], k: fx.Int32) -> fx.Uint32:
    """Just below the k-th largest of the lanes' maxima, which is found bit by bit."""
    largest = keys[0]
    for key in keys[1:]:
        largest = greatest(largest, key)
    bound = fx.Uint32(0)
    for bit in reversed(range(32)):
        higher = bound | fx.Uint32(1 << bit)
        bound = (count_bits(ballot(largest >= higher)) >= k).select(higher, bound)
    return greatest(bound, fx.Uint32(1)) - fx.Uint32(1)


def _inserted(ranking: Ranking, key: fx.Uint32, block: fx.Int32) -> Ranking:
    """The new block goes behind all that are as good, and the worse ones move up a lane."""
    keys, blocks = ranking
    key_ahead = of_previous_lane(keys, fx.Uint32(2**32 - 1))
    arriving = (key_ahead >= key).select(block, of_previous_lane(blocks, block))
    return greatest(keys, least(key_ahead, key)), (keys >= key).select(blocks, arriving)


@flyc.jit
def _offer_strip(
    ranking: Ranking, bar: fx.Uint32, keys: fx.Uint32, first: fx.Int32, k: fx.Int32
) -> tuple[Ranking, fx.Uint32]:
    waiting = ballot(keys > bar)
    while waiting != 0:
        lane = highest_lane(waiting)
        ranking = _inserted(ranking, of_lane(keys, lane), first + lane)
        bar = greatest(bar, of_lane(ranking[0], k - 1))
        waiting = (waiting ^ fx.Int64(1) << fx.Int64(lane)) & ballot(keys > bar)
    return ranking, bar


@flyc.jit
def _rank_row(score: View, out: View, count: fx.Int32, k: fx.Int32) -> None:
    row, head, lane = fx.block_idx.x, fx.block_idx.y, fx.thread_idx.x
    scores = address_of(score, head, row)
    ranking, bar = (fx.Uint32(_NO_BLOCK), fx.Int32(-1)), fx.Uint32(_NO_BLOCK)
    first = count - 1 & -_CHUNK
    chunk = _load_chunk(scores, first, count)
    while first >= 0:
        keys = [
            (strip * LANES + lane < count - first).select(_key(chunk[strip]), fx.Uint32(_NO_BLOCK))
            for strip in fx.range_constexpr(_STRIPS)
        ]
        chunk = _load_chunk(scores, first - _CHUNK, count)
        bar = greatest(bar, _bar_for(keys, k))
        for strip in fx.range_constexpr(_STRIPS - 1, -1, -1):
            ranking, bar = _offer_strip(ranking, bar, keys[strip], first + strip * LANES, k)
        first = first - _CHUNK
    place, block = address_of(out, head, row, lane), out.dtype(ranking[1])
    if lane < k:
        store(place, block)


def _topk_decode(
    score: View, out: View, seq_lens: View, width: fx.Int32, k: fx.Int32, query_len: fx.Int32, arch: str
) -> None:
    request = quotient(fx.block_idx.x, query_len)
    token = fx.block_idx.x - request * query_len
    seen = block_count(visible_tokens(request_length(seq_lens, request), token, query_len))
    _rank_row(score, out, of_lane(least(seen, width), 0), k)


def _topk_prefill(score: View, out: View, counts: View, width: fx.Int32, k: fx.Int32, arch: str) -> None:
    _rank_row(score, out, of_lane(load_clamped(counts, width, fx.block_idx.x), 0), k)


_launch_decode = Launcher(_topk_decode, LANES)
_launch_prefill = Launcher(_topk_prefill, LANES)


def index_topk_decode(
    score: Tensor, topk_idx: Tensor, seq_lens: Tensor, *, max_seq_len: int, query_len: int
) -> None:
    (heads, rows, k), width = topk_idx.shape, minimax_m3.block_count(max_seq_len)
    _launch_decode((rows, heads, 1), (score, topk_idx, seq_lens), width, k, query_len)


def index_topk_prefill(score: Tensor, topk_idx: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> None:
    (heads, rows, k), width = topk_idx.shape, minimax_m3.block_count(max_seq_len)
    _launch_prefill((rows, heads, 1), (score, topk_idx, num_valid_pages), width, k)
