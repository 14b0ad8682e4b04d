"""What Triton does in more instructions than PTX needs, or cannot say. Each helper has a plain twin."""

import triton
import triton.language as tl

from ..target import has_ptx


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To fp32. Triton takes three instructions for a pair of bf16."""
    if has_ptx() and x.numel > 1 and x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xFFFF0000; }",
            "=r,=r,r",
            [x],
            tl.float32,
            is_pure=True,
            pack=2,
        )
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From fp32, in pairs. Triton often converts one at a time, on a unit with a quarter of the rate."""
    if has_ptx() and x.numel > 1:
        CONVERT: tl.constexpr = (
            "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
        )
        return tl.inline_asm_elementwise(CONVERT, "=r,r,r", [x], DTYPE.value, is_pure=True, pack=2)
    else:
        return x.to(DTYPE)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    """Without Triton's rescaling round `exp` and division, which matters only to results below 1e-35."""
    if has_ptx():
        return tl.inline_asm_elementwise(
            """{
            .reg .f32 e;
            mul.f32 e, $1, 0fBFB8AA3B;
            ex2.approx.ftz.f32 e, e;
            add.f32 e, e, 0f3F800000;
            rcp.approx.ftz.f32 e, e;
            mul.f32 $0, $1, e;
            }""",
            "=f,f",
            [x],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return silu_plain(x)


@triton.jit
def silu_plain(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))
