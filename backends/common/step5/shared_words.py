"""Words of shared memory, by address. Triton has no such thing, so it is PTX, and for NVIDIA cards only."""

import triton
import triton.language as tl

WORD_BYTES = tl.constexpr(4)


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.jit
def declare(COUNT: tl.constexpr) -> tl.tensor:
    """The address of shared memory that belongs to this call site."""
    return asm(_declaration(COUNT), ())


@triton.jit
def own_words(words: tl.tensor, DEPTH: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """A tile's places, as each thread's address and indices from it, so that its accesses merge."""
    return words + tl.arange(0, THREADS)[None, :] * (DEPTH * WORD_BYTES), tl.arange(0, DEPTH)[:, None]


@triton.jit
def load(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    return asm("ld.shared.b32 $0, [$1];", (words + index * WORD_BYTES,))


@triton.jit
def store(words: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    asm(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }",
        (words + index * WORD_BYTES, values, tl.cast(mask, tl.int32)),
    )


@triton.constexpr_function
def _registers(operands: int) -> str:
    return "=r" + ",r" * operands


@triton.jit
def asm(TEXT: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """PTX with side effects, on 32-bit operands."""
    return tl.inline_asm_elementwise(TEXT, _registers(len(operands)), operands, tl.int32, False, pack=1)
