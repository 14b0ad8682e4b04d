"""Reads NVFP4 keys from a page and unpacks them to FP8, the format that they are scored in."""

import triton
import triton.language as tl

from dispatch.ops.minimax_m3 import NVFP4_CODE_BYTES

from .. import fp8
from ..ptx import low_byte, pick_bytes, scale_to_fp8, upper_half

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
def unpack(packed: tl.tuple) -> tl.tensor:
    """FP8 keys `[n, 128]`. A scale has only 8 magnitudes, so each code looks its key up in 8 bytes.

    The bitwise unit is the busiest, so the multiplier does what it can: that gains 9% on an H200.
    """
    words, scale_pairs = packed
    TOKENS: tl.constexpr = words.shape[0]
    scales = fp8.convert(_split_bytes(scale_pairs).to(tl.float8e4nv, bitcast=True), tl.float16)[:, :, :, None]
    small, large = scale_to_fp8(scales, (0.0, 0.5, 1.0, 1.5)), scale_to_fp8(scales, (2.0, 3.0, 4.0, 6.0))
    # A byte of 0xFF times `flip` is 0x80. Under a negative scale, whose zero key is 0x80, it is -0x80.
    flip = low_byte(small) * 0x020202 + 0x7F7F7F80

    words = words.reshape(TOKENS, 4, 2, 2)
    magnitudes = words & 0x77777777
    # A code's sign is the top bit of a byte: of `words` for odd codes, and of `words << 4` for even ones.
    first = pick_bytes(small, large, magnitudes) + pick_bytes(words << 4, words, 0xD9C8) * flip
    second = pick_bytes(small, large, upper_half(magnitudes)) + pick_bytes(words << 4, words, 0xFBEA) * flip
    return words_to_fp8(tl.join(first, second)).reshape(TOKENS, 128)


@triton.jit
def words_to_fp8(words: tl.tensor) -> tl.tensor:
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return _split_bytes(halves).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _split_bytes(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8))
