"""Reads NVFP4 keys from a page and unpacks them to FP8, the format that they are scored in."""

import triton
import triton.language as tl

from dispatch.ops.minimax_m3 import NVFP4_CODE_BYTES

from ..ptx import pick_bytes, scale_to_fp8

SCALES_START = tl.constexpr(NVFP4_CODE_BYTES)


@triton.jit
def addresses(page: tl.tensor, token: tl.tensor) -> tl.tuple:
    """Where n tokens have their code words `[n, 16]` and scale pairs `[n, 4]`. Four threads share a token."""
    words = tl.multiple_of(page + token * 64, 16).to(tl.pointer_type(tl.uint32))
    # With no more alignment than it needs, each pair is loaded by the thread that has its codes.
    pairs = tl.multiple_of(page + SCALES_START + token * 8, 2).to(tl.pointer_type(tl.uint16))
    return words[:, None] + tl.arange(0, 16), pairs[:, None] + tl.arange(0, 4)


@triton.jit
def load_packed(at: tl.tuple, TOKENS_ON: tl.constexpr, EVICTION: tl.constexpr) -> tl.tuple:
    words, pairs = at
    return (
        tl.load(words + TOKENS_ON * 16, eviction_policy=EVICTION),
        tl.load(pairs + TOKENS_ON * 4, eviction_policy=EVICTION),
    )


@triton.jit
def unpack(packed: tl.tuple, MODE: tl.constexpr = 0) -> tl.tensor:
    """FP8 keys `[n, 128]`. A scale has only 8 magnitudes, so each code looks its key up in 8 bytes."""
    words, scale_pairs = packed
    TOKENS: tl.constexpr = words.shape[0]
    scales = _split_bytes(scale_pairs).to(tl.float8e4nv, bitcast=True).to(tl.float16)[:, :, :, None]
    small, large = scale_to_fp8(scales, (0.0, 0.5, 1.0, 1.5)), scale_to_fp8(scales, (2.0, 3.0, 4.0, 6.0))

    words = words.reshape(TOKENS, 4, 2, 2)
    magnitudes = words & 0x77777777
    # A code's sign is the top bit of a byte: of `words` for odd codes, and of `words << 4` for even ones.
    if MODE & 1:
        upper = tl.inline_asm_elementwise(
            "dp2a.lo.u32.u32 $0, $1, 256, 0;", "=r,r", [magnitudes], tl.uint32, is_pure=True, pack=1
        )
    else:
        upper = magnitudes >> 16
    if MODE & 2:
        if MODE & 4:
            sign = tl.inline_asm_elementwise(
                "dp4a.u32.u32 $0, $1, 1, 0;", "=r,r", [small], tl.uint32, is_pure=True, pack=1
            )
        else:
            sign = small & 0x80
        flip = sign * 0x020202 + 0x7F7F7F80
        first = pick_bytes(small, large, magnitudes) + pick_bytes(words << 4, words, 0xD9C8) * flip
        second = pick_bytes(small, large, upper) + pick_bytes(words << 4, words, 0xFBEA) * flip
    else:
        first = pick_bytes(small, large, magnitudes) ^ (pick_bytes(words << 4, words, 0x5140) & 0x80808080)
        second = pick_bytes(small, large, upper) ^ (pick_bytes(words << 4, words, 0x7362) & 0x80808080)
    return words_to_fp8(tl.join(first, second)).reshape(TOKENS, 128)


@triton.jit
def words_to_fp8(words: tl.tensor) -> tl.tensor:
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return _split_bytes(halves).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _split_bytes(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8))
