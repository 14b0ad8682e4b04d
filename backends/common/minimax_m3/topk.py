"""The best blocks of each row, with one warp to a row.

Each lane nominates its best score, and the nominees are sorted. Few other scores can beat the k-th of
them, and those are inserted one by one. Score and block form one 64-bit key, so the order is exact.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import minimax_m3

from ..launch import KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from ..ptx import prefetch
from ..search import find_request, search_rounds
from .blocks import block_count, load_count

NO_BLOCK = tl.constexpr(-(2**63) + 0xFFFFFFFF)
"""The key below all others. Its low half is the id -1."""
WARPS_PER_MULTIPROCESSOR = 32
_TILE = tl.constexpr(1024)
"""The most scores that a warp holds at a time."""


@dataclass(frozen=True)
class Settings(KernelSettings):
    k: int
    lanes: int
    query_len: int
    """For decode rows, whose `counts` are the requests' tokens. Otherwise 0."""


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between the bits of a float and an integer of the same order. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _load_keys(scores: tl.tensor, block: tl.tensor, mask: tl.tensor) -> tl.tensor:
    score = tl.load(scores + block, mask)
    bits = tl.where(score == score, score, -float("inf")).to(tl.int32, bitcast=True)
    return tl.where(mask, _flip_negatives(bits).to(tl.int64) << 32 | block.to(tl.uint32), NO_BLOCK)


@triton.jit
def _sort_descending(keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A bitonic network across the lanes."""
    lane = tl.arange(0, S.lanes)
    for level in tl.static_range(1, 7):
        if (1 << level) <= S.lanes:
            for step in tl.static_range(level - 1, -1, -1):
                # A merge starts by comparing mirrored lanes, so that every run is sorted the same way.
                other = tl.gather(keys, lane ^ ((1 << level) - 1 if step == level - 1 else 1 << step), 0)
                keys = tl.where((other > keys) == (lane & (1 << step) == 0), other, keys)
    return keys


@triton.jit
def _broadcast(keys: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.gather(keys, tl.zeros(keys.shape, tl.int32) + lane, 0)


@triton.jit
def _insert(best: tl.tensor, keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Put those of `keys` that beat the k-th best into their places in `best`."""
    lane = tl.arange(0, S.lanes)
    waiting = tl.where(keys > _broadcast(best, S.k - 1), lane, -1)
    source = tl.max(waiting)
    while source >= 0:
        key, above = _broadcast(keys, source), tl.gather(best, tl.maximum(lane - 1, 0), 0)
        best = tl.where(best > key, best, tl.where((lane > 0) & (above < key), above, key))
        waiting = tl.where(lane == source, -1, waiting)
        source = tl.max(waiting)
    return best


@triton.jit
def _load_tile(scores: tl.tensor, top: tl.tensor, DEPTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`[lanes, DEPTH]`: each lane's scores, going down from its `top` block, since later blocks win ties.

    `top` must rise with the lane. Triton then gives each thread one lane, with its depth in registers.
    """
    below = tl.arange(0, DEPTH) * S.lanes
    return tl.load((scores + top)[:, None] - below, top[:, None] >= below, other=-float("inf"))


@triton.jit
def _prefetch_tile(scores: tl.tensor, end: tl.tensor, S: tl.constexpr) -> None:
    """One tile ahead is enough. With more, a large batch pushes its own scores out of L2."""
    below = tl.arange(0, S.lanes) * (_TILE // S.lanes)
    prefetch(scores + (end - 1 - below), below < end)


@triton.jit
def _nominee_depth(tile: tl.tensor) -> tl.tensor:
    """About where a lane's best score is. A poor choice costs only time, so depth rides in the low bits."""
    DEPTH: tl.constexpr = tile.shape[1]
    tagged = tile.to(tl.int32, bitcast=True) & -32 | tl.arange(0, DEPTH)
    return tl.max(tagged.to(tl.float32, bitcast=True), 1).to(tl.int32, bitcast=True) & (DEPTH - 1)


@triton.jit
def _admit(
    best: tl.tensor, scores: tl.tensor, tile: tl.tensor, top: tl.tensor, listed: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Insert each score of the tile that may beat the k-th best. `listed` has a bit for each that is in."""
    floor = _flip_negatives((_broadcast(best, S.k - 1) >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    bit = tl.full((), 1, tl.uint32) << tl.arange(0, tile.shape[1]).to(tl.uint32)
    beaten = listed | tl.sum(tl.where(tile < floor[:, None], bit, 0), 1)
    depths = tl.minimum((top + S.lanes) // S.lanes, tile.shape[1])
    pending = ~beaten & ((tl.full((), 1, tl.int64) << depths) - 1).to(tl.uint32)
    while tl.max(pending) != 0:
        lowest = pending & (~pending + 1)
        its_depth = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        best = _insert(best, _load_keys(scores, top - its_depth * S.lanes, pending != 0), S)
        pending ^= lowest
    return best


@triton.jit
def _best_of_last_tile(
    scores: tl.tensor, count: tl.tensor, DEPTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    top = count - S.lanes + tl.arange(0, S.lanes)
    tile = _load_tile(scores, top, DEPTH, S)
    depth = _nominee_depth(tile)
    nominee = top - depth * S.lanes
    best = _sort_descending(_load_keys(scores, nominee, nominee >= 0), S)
    return _admit(best, scores, tile, top, tl.full((), 1, tl.uint32) << depth.to(tl.uint32), S)


@triton.jit
def _best_of_row(scores: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, S.lanes)
    DEEPEST: tl.constexpr = _TILE // S.lanes
    if count <= 2 * S.lanes:
        best = _best_of_last_tile(scores, count, 2, S)
    elif count <= 8 * S.lanes:
        best = _best_of_last_tile(scores, count, 8, S)
    else:
        _prefetch_tile(scores, count - _TILE, S)
        best = _best_of_last_tile(scores, count, DEEPEST, S)
        for end in range(count - _TILE, 0, -_TILE):
            top = end - S.lanes + lane
            tile = _load_tile(scores, top, DEEPEST, S)
            _prefetch_tile(scores, end - _TILE, S)
            best = _admit(best, scores, tile, top, tl.zeros(lane.shape, tl.uint32), S)
    return best


@triton.jit
def _candidates(batch: tl.tuple, row: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The blocks that a row sees: as a ragged prefill row, as a decode row, or as given."""
    counts, starts, requests, rounds = batch
    if starts is not None:
        request = find_request(starts, requests, rounds, row)
        later = load_count(starts, request + 1, live & (requests > 0)) - 1 - row
        return block_count(load_count(counts, request, later >= 0) - tl.maximum(later, 0))
    elif S.query_len:
        later = S.query_len - 1 - row % S.query_len
        return block_count(load_count(counts, row // S.query_len, live) - later)
    else:
        return load_count(counts, row, live)


@triton.jit
def _topk(
    score: View,
    out: View,
    counts: View,
    starts: View,
    first_row: tl.int32,
    end_row: tl.int32,
    requests: tl.int32,
    rounds: tl.int32,
    width: tl.int32,
    S: tl.constexpr,
) -> None:
    head, lane, step = tl.program_id(1), tl.arange(0, S.lanes), tl.num_programs(0)
    scores = score.ptr + head * score.strides[0] + tl.program_id(0) * score.strides[1]
    follow_previous_kernel(S)
    batch = counts, starts, requests, rounds
    upcoming = _candidates(batch, first_row + tl.program_id(0), True, S)
    for row in range(first_row + tl.program_id(0), end_row, step):
        count = tl.minimum(upcoming, width)
        upcoming = _candidates(batch, row + step, row + step < end_row, S)
        best = _best_of_row(scores, count, S)
        tl.store(out.ptr + head * out.strides[0] + row * out.strides[1] + lane, best.to(tl.int32), lane < S.k)
        scores += step * score.strides[1]


@cache
def _launcher(k: int, query_len: int) -> Launcher[Settings]:
    return Launcher(_topk, Settings(k, 32 if k <= 32 else 64, query_len), num_warps=1, num_stages=1)


def topk_rows(
    score: Tensor,
    topk_idx: Tensor,
    counts: Tensor,
    width: int,
    first_row: int,
    end_row: int,
    *,
    query_len: int = 0,
    starts: Tensor | None = None,
) -> None:
    """Fill the rows of a window. Row `first_row` has its scores in row 0 of `score`.

    `counts` holds each request's tokens if `query_len` or `starts` is given, and else each row's blocks.
    """
    heads, _, k = topk_idx.shape
    resident = multiprocessors(score.device) * WARPS_PER_MULTIPROCESSOR
    programs = min(end_row - first_row, -(-resident // max(heads, 1)))
    requests = 0 if starts is None else starts.shape[0] - 1
    scalars = first_row, end_row, requests, requests and search_rounds(requests), width
    _launcher(k, query_len)((programs, heads, 1), (score, topk_idx, counts, starts), *scalars)


def index_topk_decode(
    score: Tensor, topk_idx: Tensor, seq_lens: Tensor, *, max_seq_len: int, query_len: int
) -> None:
    topk_rows(
        score, topk_idx, seq_lens, minimax_m3.block_count(max_seq_len), 0, score.shape[1], query_len=query_len
    )


def index_topk_prefill(score: Tensor, topk_idx: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> None:
    topk_rows(score, topk_idx, num_valid_pages, minimax_m3.block_count(max_seq_len), 0, score.shape[1])
