"""Finds the k best of a run of scores exactly, within one program. Ties go to the earlier score.

A first pass folds the scores into one tile of maxima. The k-th of those is a floor that few scores reach, and
a second pass lists them in order. Histograms then find the k-th of the list. Should the list fill up, it is
cut down to k, the floor rises, and the pass goes on.
"""

import triton
import triton.language as tl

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

THREADS = tl.constexpr(256)
LOWEST = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
SQUARE = tl.constexpr(WORD_BITS.value**2)
"""The scores that 32 threads mark together. A tile holds no fewer."""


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
def gather(values: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Flattened, because Triton would otherwise move the tile between threads."""
    return tl.load(values + at.reshape(at.numel), mask.reshape(at.numel)).reshape(at.shape)


@triton.jit
def scatter(target: tl.tensor, ranks: tl.tensor, tile: tl.tensor, k: tl.tensor) -> None:
    """Store the chosen places of a tile, in their order."""
    ranks = ranks.reshape(ranks.numel)
    tl.store(target + ranks, tile.reshape(tile.numel), ranks < k)


@triton.jit
def _fold(scores: tl.tensor, count: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """The maxima of a row's tiles, place by place. The floor is good if high scores seldom share a place.

    They come in runs, so neighbours never do. In shortlists they also recur, so each tile is turned further.
    """
    TILE: tl.constexpr = DEPTH * THREADS
    thread, layer = tl.arange(0, THREADS)[None, :], tl.arange(0, DEPTH)[:, None]
    whole, column = count & -TILE, layer * THREADS + thread
    maxima = tl.load(scores + whole + column, column < count - whole, other=-float("inf"))
    for start in range(0, whole, WORD_BITS * THREADS):
        for turn in tl.static_range(WORD_BITS // DEPTH):
            # Past the end, reading the last tile again is cheaper than masking the loads.
            first = start + turn * TILE
            own = (tl.minimum(first, whole - TILE) + (thread + turn * WORD_BITS) % THREADS).to(tl.uint32)
            tile = tl.load(scores + own + (layer + turn) % DEPTH * THREADS)
            maxima = tl.where(first < whole, tl.maximum(maxima, tile), maxima)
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
        # A float's exponent gives the bits that the span must lose to fit the bins.
        shift = tl.maximum(((span.to(tl.float32) / TILE).to(tl.int32, bitcast=True) >> 23) - 126, 0)
        counts = histogram(tl.minimum(drop >> shift.to(tl.uint32), TILE - 1).to(tl.int32))
        # The k-th key's bin sends one word: [its number: 11][its count - 1: 11][keys ahead of the k-th: 10].
        ahead = wanted - 1 - sum_before(counts)
        facts = (places(keys.shape[0], THREADS) << 21) + (counts - 1) * 1024 + ahead
        found = announce(facts, ahead.to(tl.uint32) < counts.to(tl.uint32))
        wanted, surplus = (found & 1023) + 1, (found >> 10 & 2047) - (found & 1023)
        skipped = (found >> 21 & 2047) << shift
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
def _mark(scores: tl.tensor, start: tl.tensor, count: tl.tensor, floor: tl.tensor) -> tl.tuple:
    """For each thread, a word that marks which of 32 consecutive scores reach `floor`, and the first's id.

    A NaN is marked, so that the list never holds fewer than k.
    """
    HALF: tl.constexpr = WORD_BITS // 2
    thread, bit = tl.arange(0, THREADS), tl.arange(0, HALF)[:, None]
    lane, own = thread % WORD_BITS, start + thread // WORD_BITS * SQUARE
    # A square that would pass the end moves back, and drops the marks of scores that are not its own.
    square = tl.minimum(own, count - SQUARE)
    words = tl.zeros((THREADS,), tl.uint32)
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
) -> tl.tuple:
    """List the regions from `start` on that reach `floor`, until the tile is full. Returns where to go on.

    Once the list holds `room` regions, which is k or more, the others must beat `floor`.
    """
    DEPTH: tl.constexpr = ids.shape[0]
    place = places(DEPTH, THREADS)
    while (start < count) & (size < ids.numel):
        words, firsts = _mark(scores, start, count, _score(floor))
        marks = count_bits(words)
        running, total = running_sum(marks)
        ids = tl.where(place < size, ids, list_bits(words, firsts, size + running - marks, DEPTH))
        size += total
        start += WORD_BITS * THREADS
        if size > room:
            size, start = room, announce(ids, place == room - 1) + 1
            floor, room = floor + 1, ids.numel
    return ids, size, start


@triton.jit
def _pick(keys: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Number the k best keys in their order, and the others k. Also returns a floor for the k-th."""
    low, high, wanted, _ = _narrow(keys, low, high, k, 0)
    above, reach = keys > high, keys >= low
    before = sum_before(tl.where(above, 1, tl.where(reach, 1 << 16, 0)))
    above_before, tied_before = before & 0xFFFF, before >> 16
    chosen = above | reach & (tied_before < wanted)
    return tl.where(chosen, above_before + tl.minimum(tied_before, wanted), k), low


@triton.jit
def find_best(
    scores: tl.tensor, count: tl.tensor, k: tl.tensor, spare: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    """The k best of more than k scores, as tiles of ids, scores and ranks by id. Other places have rank k.

    A tile must hold twice k. This may overwrite k integers at `spare`.
    """
    TILE: tl.constexpr = DEPTH * THREADS
    SLACK: tl.constexpr = TILE // 16
    place = places(DEPTH, THREADS)
    keys = _key(_fold(scores, count, DEPTH))
    filled = tl.arange(0, TILE).reshape(keys.shape) < count
    low, highest = extremes(tl.where(filled, keys, HIGHEST), keys)
    # A row that fits the tile is its own list.
    ids, ranks, size, start = place, place, count, count
    room = TILE
    if count > TILE:
        low, _, _, surplus = _narrow(keys, low, highest, k, SLACK)
        # Where many maxima tie at the floor, as zeros do, such scores must not fill the list.
        size, start, room = 0, 0, tl.where(surplus > SLACK, k, TILE)
    floor, unfinished = low, count > 0
    while unfinished:
        ids, size, start = _extend(ids, size, scores, start, count, floor, room)
        live = place < size
        # The bounds hold every key but a NaN's.
        keys = tl.minimum(tl.maximum(_key(gather(scores, ids, live)), low), highest)
        keys = tl.where(live, keys, LOWEST)
        ranks, low = _pick(keys, low, highest, k)
        unfinished = (start < count) & (low < highest)
        if unfinished:
            scatter(spare, ranks, ids, k)
            tl.debug_barrier()
            # A later region loses a tie.
            ids, size = gather(spare, place, place < k).to(tl.int32), k
            floor, room = low + 1, TILE
    return ids, _score(keys), ranks
