"""Counting and listing across a program's threads.

Triton cannot scatter to shared memory, so on NVIDIA cards a few lines of PTX do. Each has a plain twin.
A tile is `[depth, threads]`, and each thread holds consecutive places.
Each call site has its own shared memory, so a loop must pass another barrier before it repeats a call.
"""

import triton
import triton.language as tl

from ..ptx import has_ptx

WORD_BITS = tl.constexpr(32)


@triton.jit
def places(DEPTH: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, THREADS)[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]


@triton.jit
def sum_before(tile: tl.tensor) -> tl.tensor:
    """For each place, the sum of all earlier ones."""
    own = tl.sum(tile, 0)
    return (tl.cumsum(own, 0) - own)[None, :] + tl.cumsum(tile, 0) - tile


@triton.jit
def announce(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The one value whose `mask` is set."""
    if has_ptx():
        word = _shared_words(1)
        _store_shared(word, values, mask)
        tl.debug_barrier()
        return _load_shared(word)
    else:
        return announce_plain(values, mask)


@triton.jit
def announce_plain(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def extremes(lows: tl.tensor, highs: tl.tensor) -> tl.tuple:
    """The least of one tile and the greatest of another."""
    if has_ptx():
        WARPS: tl.constexpr = lows.shape[1] // 32
        pairs, warp, lane = _shared_words(2 * WARPS), tl.arange(0, WARPS)[:, None], tl.arange(0, 32)
        _store_shared(pairs + warp * 8, tl.min(tl.min(lows, 0).reshape(WARPS, 32), 1)[:, None], lane == 0)
        _store_shared(
            pairs + warp * 8 + 4, tl.max(tl.max(highs, 0).reshape(WARPS, 32), 1)[:, None], lane == 0
        )
        tl.debug_barrier()
        pair = pairs + lane % WARPS * 8
        return tl.min(_load_shared(pair)), tl.max(_load_shared(pair + 4))
    else:
        return extremes_plain(lows, highs)


@triton.jit
def extremes_plain(lows: tl.tensor, highs: tl.tensor) -> tl.tuple:
    return tl.min(lows), tl.max(highs)


@triton.jit
def histogram(bins: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """For each place, how many of `bins` name it."""
    if has_ptx():
        counts = _shared_words(bins.numel)
        own = counts + places(bins.shape[0], bins.shape[1]) * 4
        _asm("st.shared.b32 [$1], 0;", (own,))
        tl.debug_barrier()
        _asm(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p red.shared.add.u32 [$1], 1; }",
            (counts + bins * 4, mask.to(tl.int32)),
        )
        tl.debug_barrier()
        return _load_shared(own)
    else:
        return histogram_plain(bins, mask)


@triton.jit
def histogram_plain(bins: tl.tensor, mask: tl.tensor) -> tl.tensor:
    counts = tl.histogram(bins.reshape(bins.numel), bins.numel, mask.reshape(bins.numel))
    return counts.reshape(bins.shape[1], bins.shape[0]).trans()


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """Compilers turn this into one instruction."""
    words = words.to(tl.uint32)
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def list_bits(words: tl.tensor, first_places: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """A tile with the number of each set bit, counted across the threads' words.

    A word's bits go to consecutive places from its `first_places`. Other places are unspecified.
    """
    if has_ptx():
        THREADS: tl.constexpr = words.shape[0]
        numbers = _shared_words(THREADS * DEPTH)
        _asm(
            """{
            .reg .b32 word, at, bit; .reg .pred more;
            mov.b32 word, $1; mov.b32 at, $2;
            next: setp.ne.b32 more, word, 0; setp.lt.and.u32 more, at, $3, more; @!more bra done;
            brev.b32 bit, word; bfind.shiftamt.u32 bit, bit; add.u32 bit, bit, $4; st.shared.b32 [at], bit;
            add.u32 at, at, 4; sub.u32 bit, word, 1; and.b32 word, word, bit; bra next;
            done: }""",
            (
                words,
                numbers + first_places * 4,
                numbers + THREADS * DEPTH * 4,
                tl.arange(0, THREADS) * WORD_BITS,
            ),
        )
        tl.debug_barrier()
        return _load_shared(numbers + places(DEPTH, THREADS) * 4)
    else:
        return list_bits_plain(words, first_places, DEPTH)


@triton.jit
def list_bits_plain(words: tl.tensor, first_places: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Each place finds its word, then its bit, by bisection."""
    THREADS: tl.constexpr = words.shape[0]
    place = places(DEPTH, THREADS).reshape(THREADS * DEPTH)
    owner = tl.zeros_like(place)
    for level in tl.static_range(9, -1, -1):
        if (1 << level) < THREADS:
            owner += tl.where(tl.gather(first_places, owner + (1 << level), 0) <= place, 1 << level, 0)
    word, earlier = tl.gather(words, owner, 0).to(tl.int32), place - tl.gather(first_places, owner, 0)
    bit = tl.zeros_like(place)
    for level in tl.static_range(4, -1, -1):
        bit += tl.where(count_bits(word & (1 << (bit + (1 << level))) - 1) <= earlier, 1 << level, 0)
    return (owner * WORD_BITS + bit).reshape(DEPTH, THREADS)


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.jit
def _shared_words(COUNT: tl.constexpr) -> tl.tensor:
    """The address of shared memory that belongs to this call site."""
    return _asm(_declaration(COUNT), ())


@triton.jit
def _load_shared(address: tl.tensor) -> tl.tensor:
    return _asm("ld.shared.b32 $0, [$1];", (address,))


@triton.jit
def _store_shared(address: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    _asm(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }",
        (address, values, mask.to(tl.int32)),
    )


@triton.jit
def _asm(TEXT: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """PTX with side effects, on 32-bit operands."""
    return tl.inline_asm_elementwise(TEXT, _registers(len(operands)), operands, tl.int32, False, pack=1)


@triton.constexpr_function
def _registers(operands: int) -> str:
    return "=r" + ",r" * operands
