"""FP8 arithmetic that is quick on every card.

Triton emulates e4m3fn on gfx942, at some 25 instructions for each element. That card's own flavour is
e4m3fnuz, in which the same byte is worth half as much, and 0x80 is NaN instead of -0. There these helpers
work on the bytes instead, and a NaN reads as ±480.
"""

from typing import Any

import triton
import triton.language as tl

from .launch import INTERPRETED


def _targets_fnuz(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(not INTERPRETED and _semantic.builder.options.arch == "gfx942")


_is_fnuz = _targets_fnuz if INTERPRETED else tl.core.builtin(_targets_fnuz)


@triton.jit
def convert(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`values.to(DTYPE)`, for FP8, fp16 or bf16."""
    if not _is_fnuz() or values.dtype != tl.float8e4nv or tl.float8e4nv == DTYPE:
        return values.to(DTYPE)
    elif tl.float16 == DTYPE:  # With its fields in place, the number is too small by the gap between biases.
        bits = values.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        return bits.to(tl.float16, bitcast=True) * 256.0
    else:
        bits = values.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000
        exact = (bits.to(tl.float32, bitcast=True) * 2.0**120).to(tl.int32, bitcast=True)
        return (exact >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def dot(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """`tl.dot`, of two operands of any one dtype."""
    if _is_fnuz() and first.dtype == tl.float8e4nv:
        return tl.dot(_as_fnuz(first), _as_fnuz(second)) * 4.0
    else:
        return tl.dot(first, second)


@triton.jit
def _as_fnuz(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint8, bitcast=True)
    return tl.where(bits == 0x80, 0, bits).to(tl.uint8).to(tl.float8e4b8, bitcast=True)
