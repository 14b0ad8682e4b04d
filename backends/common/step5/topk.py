"""The best regions of each row, exactly, with one program to a row.

A first pass folds the row into one tile of maxima. The k-th of those is a floor that few scores reach, and a
second pass lists them in order. Histograms then find the k-th of the list. If the list fills up, it is cut
down to k, the floor rises, and the pass goes on. When rows are few, an earlier launch shortlists the best
of each part of a long row in the same way.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from ..ptx import prefetch
from .tally import (
    WORD_BITS,
    announce,
    count_bits,
    extremes,
    histogram,
    list_bits,
    not_below,
    places,
    running_sum,
    sum_before,
)

TUNE = {}
LOWEST = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
SQUARE = tl.constexpr(WORD_BITS.value**2)
"""The scores that 32 threads mark together. A tile holds no fewer."""


@dataclass(frozen=True)
class Settings(KernelSettings):
    threads: int
    depth: int
    """The places of a tile that each thread holds. A tile holds at least twice k."""
    early: int
    long_row: int
    part: int


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Between the bits of a float and an integer key of the same order, in which -0 is +0."""
    return tl.where(bits < 0, LOWEST - bits, bits)


@triton.jit
def _key(score: tl.tensor) -> tl.tensor:
    return _mirror_negatives(score.to(tl.int32, bitcast=True))


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    return _mirror_negatives(key).to(tl.float32, bitcast=True)


@triton.jit
def _gather(values: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Flattened, because Triton would otherwise move the tile between threads."""
    return tl.load(values + at.reshape(at.numel), mask.reshape(at.numel)).reshape(at.shape)


@triton.jit
def _scatter(target: tl.tensor, ranks: tl.tensor, tile: tl.tensor, k: tl.tensor) -> None:
    ranks = ranks.reshape(ranks.numel)
    tl.store(target + ranks, tile.reshape(tile.numel), ranks < k)


@triton.jit
def _fold(scores: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The maxima of a row's tiles, place by place. High scores come in runs, so neighbours must not meet."""
    TILE: tl.constexpr = S.depth * S.threads
    thread, layer = tl.arange(0, S.threads)[None, :], tl.arange(0, S.depth)[:, None]
    tiles, column = tl.arange(0, WORD_BITS // S.depth)[:, None, None] * TILE, layer * S.threads + thread
    whole = count & -TILE
    maxima = tl.load(scores + whole + column, column < count - whole, other=-float("inf"))
    for start in range(0, whole, WORD_BITS * S.threads):
        if S.early:
            line = start + (S.threads + tl.arange(0, S.threads)) * WORD_BITS
            prefetch(scores + line, line < count)
        # Reading the last whole tile again changes no maximum, and spares a mask on each load.
        firsts = tl.minimum(start + tiles, whole - TILE).to(tl.uint32)
        span = tl.load(scores + thread + firsts + layer * S.threads)
        maxima = tl.maximum(maxima, tl.max(span, 0))
    return maxima


@triton.jit
def _narrow(keys: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor, slack: tl.tensor) -> tl.tuple:
    """Close `low` and `high` in on the k-th key, until they meet or at most `k + slack` keys reach `low`.

    Also returns how many keys between them are among the k best, and a bound on how many are not.
    """
    TILE: tl.constexpr = keys.numel
    wanted, surplus = k, TILE
    while (surplus > slack) & (low < high):
        # Bin 0 holds the highest keys. Keys outside the span, even those above it, fall at its end or later.
        span, drop = (high - low).to(tl.uint32), (high - keys).to(tl.uint32)
        shift = tl.maximum(((span.to(tl.float32) / TILE).to(tl.int32, bitcast=True) >> 23) - 126, 0)
        counts = histogram(tl.minimum(drop >> shift.to(tl.uint32), TILE - 1).to(tl.int32))
        # The bin of the k-th key sends one word: [its number: 11][its count - 1: 11][keys before the k-th: 10].
        before = wanted - 1 - sum_before(counts)
        facts = (places(keys.shape[0], keys.shape[1]) << 21) + (counts - 1) * 1024 + before
        found = announce(facts, before.to(tl.uint32) < counts.to(tl.uint32))
        wanted, surplus, skipped = (
            (found & 1023) + 1,
            (found >> 10 & 2047) - (found & 1023),
            (found >> 21 & 2047) << shift,
        )
        high -= skipped
        low = high - tl.minimum(span - skipped.to(tl.uint32), ((1 << shift) - 1).to(tl.uint32)).to(tl.int32)
        if surplus > TILE // 8:
            # A crowded bin is likely to hold ties or a cluster, which span far less than it does.
            low, high = extremes(tl.where(keys >= low, keys, high), tl.where(keys <= high, keys, low))
    return low, high, wanted, surplus


@triton.jit
def _transpose_bits(words: tl.tensor) -> tl.tensor:
    """Within each 32 words, bit j of word i becomes bit i of word j."""
    words = words.reshape(words.numel // WORD_BITS, WORD_BITS)
    lane = tl.arange(0, WORD_BITS)[None, :].broadcast_to(words.shape)
    for level in tl.static_range(5):
        other, upper = tl.gather(words, lane ^ 1 << level, 1), lane & 1 << level != 0
        low_bits = tl.full((), 0xFFFFFFFF // ((1 << (1 << level)) + 1), tl.uint32)
        kept = tl.where(upper, ~low_bits, low_bits)
        words = words & kept | tl.where(upper, other >> (1 << level), other << (1 << level)) & ~kept
    return words.reshape(words.numel)


@triton.jit
def _mark(
    scores: tl.tensor, start: tl.tensor, count: tl.tensor, floor: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """For each thread, a word that marks which of 32 consecutive scores reach `floor`, and the first's id.

    A NaN is marked, so that the list never holds fewer than k.
    """
    HALF: tl.constexpr = WORD_BITS // 2
    thread, bit = tl.arange(0, S.threads), tl.arange(0, HALF)[:, None]
    lane, own = thread % WORD_BITS, start + thread // WORD_BITS * SQUARE
    # A square that would pass the end moves back, and drops the marks of scores that are not its own.
    square = tl.minimum(own, count - SQUARE)
    words = tl.zeros((S.threads,), tl.uint32)
    for half in tl.static_range(2):
        marks = not_below(tl.load(scores + (square + lane)[None, :] + (half * HALF + bit) * WORD_BITS), floor)
        words |= tl.sum(marks * (1 << bit).to(tl.float32), 0).to(tl.uint32) << half * HALF
    first = square + lane * WORD_BITS
    dropped = tl.minimum(tl.maximum(own - first, 0), WORD_BITS)
    return _transpose_bits(words) & (tl.full((), -1, tl.int64) << dropped).to(tl.uint32), first


@triton.jit
def _extend(
    ids: tl.tensor,
    size: tl.tensor,
    scores: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    room: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """List the regions from `start` on that reach `floor`, until the tile is full. Returns where to go on.

    Once the list holds `room` regions, which is k or more, the others must beat `floor`.
    """
    place = places(S.depth, S.threads)
    while (start < count) & (size < ids.numel):
        words, firsts = _mark(scores, start, count, _score(floor), S)
        marks = count_bits(words)
        running, total = running_sum(marks)
        ids = tl.where(place < size, ids, list_bits(words, firsts, size + running - marks, S.depth))
        size += total
        start += WORD_BITS * S.threads
        if size > room:
            size, start = room, announce(ids, place == room - 1) + 1
            floor, room = floor + 1, ids.numel
    return ids, size, start


@triton.jit
def _select(scores: tl.tensor, count: tl.tensor, k: tl.tensor, spare: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The k best of more than k scores, as tiles of ids, keys and ranks by id. Other places have rank k.

    It may overwrite k integers at `spare`.
    """
    TILE: tl.constexpr = S.depth * S.threads
    place = places(S.depth, S.threads)
    keys = _key(_fold(scores, count, S))
    filled = tl.arange(0, TILE).reshape(keys.shape) < count
    low, highest = extremes(tl.where(filled, keys, HIGHEST), keys)
    ids, ranks, size, start = place, place, count, count
    room = TILE
    if count > TILE:
        low, _, _, surplus = _narrow(keys, low, highest, k, TILE // 16)
        size, start, room = 0, 0, tl.where(surplus > TILE // 16, k, TILE)
    floor, unfinished = low, count > 0
    while unfinished:
        ids, size, start = _extend(ids, size, scores, start, count, floor, room, S)
        live = place < size
        # The bounds hold every key but a NaN's.
        keys = tl.minimum(tl.maximum(_key(_gather(scores, ids, live)), low), highest)
        keys = tl.where(live, keys, LOWEST)
        low, high, wanted, _ = _narrow(keys, low, highest, k, 0)
        above, reach = keys > high, keys >= low
        before = sum_before(tl.where(above, 1, tl.where(reach, 1 << 16, 0)))
        chosen = above | reach & (before >> 16 < wanted)
        ranks = tl.where(chosen, (before & 0xFFFF) + tl.minimum(before >> 16, wanted), k)
        unfinished = (start < count) & (low < highest)
        if unfinished:
            _scatter(spare, ranks, ids, k)
            tl.debug_barrier()
            # A later region loses a tie.
            ids, size = _gather(spare, place, place < k).to(tl.int32), k
            floor, room = low + 1, TILE
    return ids, keys, ranks


@triton.jit
def _candidates(current: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(current, 0), width).to(tl.int32)


@triton.jit
def _parts(count: tl.tensor, most: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(count > S.long_row, tl.minimum(tl.cdiv(count, S.part), most), 1)


@triton.jit
def _shortlist(
    scores: View, current: View, lists: View, width: tl.int32, k: tl.int32, S: tl.constexpr
) -> None:
    """A row of `lists` gets the scores, then the ids, of the k best of each part."""
    follow_previous_kernel(S)
    row, part = tl.program_id(0), tl.program_id(1)
    count = _candidates(tl.load(current.ptr + row * current.strides[0]), width)
    parts = _parts(count, tl.num_programs(1), S)
    if (parts > 1) & (part < parts):
        length = tl.cdiv(count, parts * WORD_BITS) * WORD_BITS
        first = part * length
        listed = lists.ptr + row * lists.strides[0] + part * k
        listed_ids = (listed + tl.num_programs(1) * k).to(tl.pointer_type(tl.int32))
        own = scores.ptr + row * scores.strides[0] + first
        ids, keys, ranks = _select(own, tl.minimum(length, count - first), k, listed_ids, S)
        _scatter(listed, ranks, _score(keys), k)
        _scatter(listed_ids, ranks, first + ids, k)


@triton.jit
def _topk(
    scores: View,
    current: View,
    out: View,
    lists: View,
    width: tl.int32,
    k: tl.int32,
    most_parts: tl.int32,
    S: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    follow_previous_kernel(S)
    region = tl.load(current.ptr + row * current.strides[0])
    count, regions = _candidates(region, width), out.ptr + row * out.strides[0]
    tl.store(regions + k, region)
    if count <= k:
        rank = tl.arange(0, S.depth * S.threads // 2)
        tl.store(regions + rank, tl.maximum(rank - (k - count), -1), rank < k)
    else:
        source, parts = scores.ptr + row * scores.strides[0], _parts(count, most_parts, S)
        listed = lists.ptr + row * lists.strides[0]
        if parts > 1:
            source, count = listed, parts * k
        ids, _, ranks = _select(source, count, k, regions, S)
        if parts > 1:
            ids = _gather(listed + most_parts * k, ids, ranks < k).to(tl.int32, bitcast=True)
        _scatter(regions, ranks, ids, k)


@cache
def _launcher(kernel: triton.JITFunction, threads: int, depth: int) -> Launcher[Settings]:
    settings = Settings(threads, depth, TUNE.get("early", 0), TUNE.get("long", 24576), TUNE.get("part", 8192))
    return Launcher(kernel, settings, num_warps=threads // 32, num_stages=1, maxnreg=TUNE.get("regs", 64))


def topk_regions(
    scores: Tensor, current: Tensor, topk: int, *, topk_lengths: Tensor | None, sort: bool, out: Tensor
) -> None:
    rows, width = scores.shape
    k, tile = min(topk, width), TUNE.get("tile", (256, 4)) if topk <= 512 else (512, 4)
    parts = min(TUNE.get("parts", 16), 8 * multiprocessors(scores.device) // max(rows, 1))
    if width <= TUNE.get("long", 24576):
        parts = 1
    lists = scores.new_empty((rows, 2 * parts * k)) if parts > 1 else scores
    _launcher(_shortlist, *TUNE.get("tile1", tile))(
        (rows * (parts > 1), parts, 1), (scores, current, lists), width, k
    )
    _launcher(_topk, *tile)((rows, 1, 1), (scores, current, out, lists), width, k, parts)
