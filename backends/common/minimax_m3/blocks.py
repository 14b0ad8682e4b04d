"""What the scorers and the top-k agree on: which blocks a row sees, and which of them are forced."""

import triton
import triton.language as tl

from dispatch.ops import minimax_m3

from ..launch import View

BLOCK = tl.constexpr(minimax_m3.BLOCK_TOKENS)
WIDTH = tl.constexpr(minimax_m3.KEY_WIDTH)
QUAD = tl.constexpr(4)
"""Both scorers take four consecutive blocks at a time."""
_INITIAL_SCORE = tl.constexpr(minimax_m3.INITIAL_SCORE)
_LOCAL_SCORE = tl.constexpr(minimax_m3.LOCAL_SCORE)
_LONGEST = tl.constexpr(2**31 - 1)


@triton.jit
def load_count(vector: View, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Entries of a vector of lengths, as int32 and not negative."""
    count = tl.load(vector.ptr + index * vector.strides[0], mask, other=0)
    return tl.minimum(tl.maximum(count, 0), _LONGEST).to(tl.int32)


@triton.jit
def block_count(tokens: tl.tensor) -> tl.tensor:
    return ((tl.maximum(tokens, 0).to(tl.uint32) + (BLOCK - 1)) // BLOCK).to(tl.int32)


@triton.jit
def page_address(cache: View, page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """A page that does not exist reads as one that does: its score is unspecified."""
    return cache.ptr + tl.minimum(tl.maximum(page, 0), pages - 1) * cache.strides[0]


@triton.jit
def is_scored(
    block: tl.tensor, seen: tl.tensor, init_blocks: tl.tensor, local_blocks: tl.tensor
) -> tl.tensor:
    """Whether a row that sees `seen` blocks gets a product for this one, and not `fixed_score`."""
    return (block >= init_blocks) & (block < seen - local_blocks)


@triton.jit
def fixed_score(block: tl.tensor, seen: tl.tensor, local_blocks: tl.tensor) -> tl.tensor:
    forced = tl.where(block >= seen - local_blocks, _LOCAL_SCORE, _INITIAL_SCORE)
    return tl.where(block >= seen, -float("inf"), forced)


@triton.jit
def operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorder dimensions, so that a thread's 32 consecutive ones are its part of an FP8 matrix operand."""
    ROWS: tl.constexpr = tile.shape[0]
    return tile.reshape(ROWS, 4, 8, 4).permute(0, 2, 1, 3).reshape(ROWS, WIDTH)
