"""Inline PTX. A helper that computes has a plain twin, for other vendors and for Triton's interpreter."""

import triton
import triton.language as tl

from .target import has_ptx

LINE_BYTES = tl.constexpr(128)


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Ask for cache lines to be brought to L2. It changes no result, so it may come before the wait."""
    if has_ptx():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers, mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of `high:low` that nibble i of `selector` names.

    A nibble of 8 or more gives eight copies of the top bit of byte `nibble - 8`.
    """
    if has_ptx():
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, is_pure=True, pack=1
        )
    else:
        return pick_bytes_plain(low, high, selector)


@triton.jit
def pick_bytes_plain(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    source = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    picked = tl.zeros_like(low)
    for place in tl.static_range(4):
        nibble = selector >> (4 * place)
        byte = source >> (nibble & 7) * 8 & 0xFF
        byte = tl.where(nibble & 8 != 0, (byte >> 7) * 0xFF, byte)
        picked = picked | byte.to(tl.uint32) << (8 * place)
    return picked


@triton.jit
def low_byte(word: tl.tensor) -> tl.tensor:
    """As a dot product, which runs on the multiplier and leaves the bitwise unit free."""
    if has_ptx():
        return tl.inline_asm_elementwise("dp4a.u32.u32 $0, $1, 1, 0;", "=r,r", [word], tl.uint32, True, 1)
    else:
        return word & 0xFF


@triton.jit
def upper_half(word: tl.tensor) -> tl.tensor:
    """On the multiplier, like `low_byte`."""
    if has_ptx():
        return tl.inline_asm_elementwise(
            "dp2a.lo.u32.u32 $0, $1, 256, 0;", "=r,r", [word], tl.uint32, True, 1
        )
    else:
        return word >> 16


@triton.jit
def scale_to_fp8(scale: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    """An fp16 `scale` times four factors, as the four saturated FP8 bytes of a word."""
    if has_ptx():
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 both, first, second; .reg .b16 low, high;
            mov.b32 both, {$1, $1};
            mul.rn.f16x2 first, both, $2;
            mul.rn.f16x2 second, both, $3;
            cvt.rn.satfinite.e4m3x2.f16x2 low, first;
            cvt.rn.satfinite.e4m3x2.f16x2 high, second;
            mov.b32 $0, {low, high};
            }""",
            "=r,h,r,r",
            [scale, _fp16_pair(FACTORS[0], FACTORS[1]), _fp16_pair(FACTORS[2], FACTORS[3])],
            tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        return scale_to_fp8_plain(scale, FACTORS)


@triton.jit
def scale_to_fp8_plain(scale: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    """Made 2¹²⁰ times smaller, an fp32 has FP8's exponent and subnormals, so a shift rounds it."""
    size = tl.abs(scale.to(tl.float32)) * 2.0**-120
    word = (scale.to(tl.uint16, bitcast=True) >> 15).to(tl.uint32) * 0x80808080
    for place in tl.static_range(4):
        bits = (size * FACTORS[place]).to(tl.uint32, bitcast=True)
        word = word | tl.minimum((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20, 0x7E) << (8 * place)
    return word


@triton.jit
def _fp16_pair(LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    low = tl.full((), LOW, tl.float16).to(tl.uint16, bitcast=True)
    high = tl.full((), HIGH, tl.float16).to(tl.uint16, bitcast=True)
    return high.to(tl.uint32) << 16 | low.to(tl.uint32)


@triton.jit
def schedule_fence() -> None:
    """A branch that is never taken, and that the assembler moves no work across.

    Left alone, it puts loads off until others have arrived, or starts work early and runs out of registers.
    """
    if has_ptx():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %nctaid.z; setp.eq.u32 p, $0, 0; @p trap; }",
            "=r",
            [],
            tl.int32,
            is_pure=False,
            pack=1,
        )
