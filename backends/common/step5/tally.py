"""Counting and listing across a program's threads.

Triton cannot scatter to shared memory, and its reductions take three barriers. So on NVIDIA cards a few lines
of PTX do both. Each helper has a plain twin. A tile is `[depth, threads]`, and each thread holds consecutive
places. Each call site has its own shared memory, so a loop must pass another barrier between two calls.
"""

import triton
import triton.language as tl

from ..launch import LANES
from ..target import has_ptx
from . import shared_words
from .shared_words import WORD_BYTES, asm

WORD_BITS = tl.constexpr(32)


@triton.jit
def places(DEPTH: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, THREADS)[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]


@triton.jit
def sum_before(tile: tl.tensor) -> tl.tensor:
    """For each place, the sum of all earlier ones."""
    own = tl.sum(tile, 0)
    running, _ = running_sum(own)
    return (running - own)[None, :] + tl.cumsum(tile, 0) - tile


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """Compilers turn this into one instruction."""
    words = words.to(tl.uint32)
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def not_below(scores: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """0.0 or 1.0, in one instruction. A NaN is not below anything."""
    if has_ptx():
        return tl.inline_asm_elementwise(
            "set.geu.f32.f32 $0, $1, $2;", "=f,f,f", [scores, floor], tl.float32, True, pack=1
        )
    else:
        return not_below_plain(scores, floor)


@triton.jit
def not_below_plain(scores: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(scores < floor, 0.0, 1.0)


@triton.jit
def running_sum(values: tl.tensor) -> tl.tuple:
    """The sum of the values up to each thread's own, and that of all."""
    if has_ptx():
        WARPS: tl.constexpr = values.numel // LANES
        sums, warp, lane = shared_words.declare(WARPS), tl.arange(0, WARPS)[:, None], tl.arange(0, LANES)
        running = values.reshape(WARPS, LANES)
        for level in tl.static_range(5):
            running = asm(
                """{ .reg .pred inside; .reg .b32 earlier; shfl.sync.up.b32 earlier|inside, $1, $2, 0, -1;
                mov.b32 $0, $1; @inside add.s32 $0, $0, earlier; }""",
                (running, 1 << level),
            )
        shared_words.store(sums, warp, running, lane == LANES - 1)
        tl.debug_barrier()
        earlier = tl.where(
            lane < warp, shared_words.load(sums, (lane % WARPS)[None, :].broadcast_to(WARPS, LANES)), 0
        )
        total = tl.sum(tl.where(lane < WARPS, shared_words.load(sums, lane % WARPS), 0))
        return (running + tl.sum(earlier, 1, keep_dims=True)).reshape(values.numel), total
    else:
        return running_sum_plain(values)


@triton.jit
def running_sum_plain(values: tl.tensor) -> tl.tuple:
    return tl.cumsum(values, 0), tl.sum(values)


@triton.jit
def announce(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The one value whose `mask` is set."""
    if has_ptx():
        word = shared_words.declare(1)
        shared_words.store(word, 0, values, mask)
        tl.debug_barrier()
        return shared_words.load(word, 0)
    else:
        return announce_plain(values, mask)


@triton.jit
def announce_plain(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def extremes(lows: tl.tensor, highs: tl.tensor) -> tl.tuple:
    """The least of one tile and the greatest of another."""
    if has_ptx():
        WARPS: tl.constexpr = lows.shape[1] // LANES
        pairs, warp, lane = shared_words.declare(2 * WARPS), tl.arange(0, WARPS)[:, None], tl.arange(0, LANES)
        shared_words.store(
            pairs, 2 * warp, tl.min(tl.min(lows, 0).reshape(WARPS, LANES), 1)[:, None], lane == 0
        )
        shared_words.store(
            pairs, 2 * warp + 1, tl.max(tl.max(highs, 0).reshape(WARPS, LANES), 1)[:, None], lane == 0
        )
        tl.debug_barrier()
        return tl.min(shared_words.load(pairs, lane % WARPS * 2)), tl.max(
            shared_words.load(pairs, lane % WARPS * 2 + 1)
        )
    else:
        return extremes_plain(lows, highs)


@triton.jit
def extremes_plain(lows: tl.tensor, highs: tl.tensor) -> tl.tuple:
    return tl.min(lows), tl.max(highs)


@triton.jit
def histogram(bins: tl.tensor) -> tl.tensor:
    """For each place, how many of `bins` name it."""
    if has_ptx():
        counts = shared_words.declare(bins.numel)
        own, layer = shared_words.own_words(counts, bins.shape[0], bins.shape[1])
        shared_words.store(own, layer, 0, True)
        tl.debug_barrier()
        asm("red.shared.add.u32 [$1], 1;", (counts + bins * WORD_BYTES,))
        tl.debug_barrier()
        return shared_words.load(own, layer)
    else:
        return histogram_plain(bins)


@triton.jit
def histogram_plain(bins: tl.tensor) -> tl.tensor:
    return tl.histogram(bins.reshape(bins.numel), bins.numel).reshape(bins.shape[1], bins.shape[0]).trans()


@triton.jit
def list_bits(
    words: tl.tensor, first_numbers: tl.tensor, first_places: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """A tile with the numbers of the set bits of the threads' words.

    A word's bits count from its `first_numbers`, and go to consecutive places from its `first_places`, as far
    as the tile reaches. Other places are unspecified.
    """
    if has_ptx():
        TILE: tl.constexpr = words.numel * DEPTH
        numbers = shared_words.declare(TILE)
        asm(
            """{
            .reg .b32 word, at, bit; .reg .pred more;
            mov.b32 word, $1; mov.b32 at, $3;
            next: setp.ne.b32 more, word, 0; setp.lt.and.u32 more, at, $4, more; @!more bra done;
            brev.b32 bit, word; bfind.shiftamt.u32 bit, bit; add.u32 bit, bit, $2; st.shared.b32 [at], bit;
            add.u32 at, at, 4; sub.u32 bit, word, 1; and.b32 word, word, bit; bra next;
            done: }""",
            (words, first_numbers, numbers + first_places * WORD_BYTES, numbers + TILE * WORD_BYTES),
        )
        tl.debug_barrier()
        own, layer = shared_words.own_words(numbers, DEPTH, words.numel)
        return shared_words.load(own, layer)
    else:
        return list_bits_plain(words, first_numbers, first_places, DEPTH)


@triton.jit
def list_bits_plain(
    words: tl.tensor, first_numbers: tl.tensor, first_places: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Each place finds its word, then its bit, by bisection."""
    THREADS: tl.constexpr = words.numel
    place = places(DEPTH, THREADS).reshape(THREADS * DEPTH)
    owner = tl.zeros_like(place)
    for level in tl.static_range(9, -1, -1):
        if (1 << level) < THREADS:
            owner += tl.where(tl.gather(first_places, owner + (1 << level), 0) <= place, 1 << level, 0)
    word, earlier = tl.gather(words, owner, 0).to(tl.int32), place - tl.gather(first_places, owner, 0)
    bit = tl.zeros_like(place)
    for level in tl.static_range(4, -1, -1):
        bit += tl.where(count_bits(word & (1 << (bit + (1 << level))) - 1) <= earlier, 1 << level, 0)
    return (tl.gather(first_numbers, owner, 0) + bit).reshape(DEPTH, THREADS)
