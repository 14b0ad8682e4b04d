"""What the scorers and the top-k agree on: which blocks a row sees, and which of them are forced."""

import triton
import triton.language as tl

from dispatch.ops import minimax_m3

from ..launch import THROUGH_L1, View
from ..numbers import bounded
from ..ptx import prefetch

BLOCK = tl.constexpr(minimax_m3.BLOCK_TOKENS)
WIDTH = tl.constexpr(minimax_m3.KEY_WIDTH)
QUAD = tl.constexpr(4)
"""Both scorers take four consecutive blocks at a time."""
_INITIAL_SCORE = tl.constexpr(minimax_m3.INITIAL_SCORE)
_LOCAL_SCORE = tl.constexpr(minimax_m3.LOCAL_SCORE)
_LONGEST = tl.constexpr(2**31 - 1)


@triton.jit
def load_count(
    vector: View, index: tl.tensor, mask: tl.tensor, CACHE: tl.constexpr = THROUGH_L1
) -> tl.tensor:
    """Entries of a vector of lengths, as int32 and not negative."""
    count = tl.load(vector.ptr + index * vector.strides[0], mask, other=0, cache_modifier=CACHE)
    return bounded(count, _LONGEST)


@triton.jit
def prefetch_metadata(table: View, seq_lens: View, requests: tl.tensor, columns: tl.tensor) -> None:
    """Each thread of the first programs asks for 8 entries, which shortens the chain of loads to a page."""
    thread = tl.arange(0, 128)
    prefetch(seq_lens.ptr + thread * 8 * seq_lens.strides[0], thread * 8 < requests)
    if tl.program_id(0) < 64:
        sector, sectors = tl.program_id(0) * 128 + thread, tl.maximum(tl.cdiv(columns, 8), 1)
        request = sector // sectors
        at = table.ptr + request * table.strides[0] + sector % sectors * 8 * table.strides[1]
        prefetch(at, request < requests)


@triton.jit
def block_count(tokens: tl.tensor) -> tl.tensor:
    return ((tl.maximum(tokens, 0).to(tl.uint32) + (BLOCK - 1)) // BLOCK).to(tl.int32)


@triton.jit
def page_address(cache: View, page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """A page that does not exist reads as one that does: its score is unspecified."""
    return cache.ptr + tl.minimum(tl.maximum(page, 0), pages - 1) * cache.strides[0]


@triton.jit
def store_scores(
    cells: tl.tensor,
    products: tl.tensor,
    mask: tl.tensor,
    block: tl.tensor,
    seen: tl.tensor,
    init_blocks: tl.tensor,
    local_blocks: tl.tensor,
) -> None:
    """Store the products, but a fixed score for each block that is forced, or past the `seen` ones."""
    is_local = block >= seen - local_blocks
    is_fixed = is_local | (block < init_blocks)
    fixed = tl.where(block >= seen, -float("inf"), tl.where(is_local, _LOCAL_SCORE, _INITIAL_SCORE))
    # One store of a choice would have the masks computed in two layouts, and spill registers.
    tl.store(cells, products, mask & ~is_fixed)
    tl.store(cells, fixed, mask & is_fixed)


@triton.jit
def operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorder dimensions, so that a thread's 32 consecutive ones are its part of an FP8 matrix operand."""
    ROWS: tl.constexpr = tile.shape[0]
    return tile.reshape(ROWS, 4, 8, 4).permute(0, 2, 1, 3).reshape(ROWS, WIDTH)
