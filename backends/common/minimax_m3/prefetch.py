"""Warms L2 while the previous kernel still runs, which shortens a scorer's chain of dependent loads.

What is read here may be stale. It only chooses what to prefetch, and it bypasses L1, so no later load sees it.
"""

import triton
import triton.language as tl

from ..launch import View
from ..ptx import prefetch, prefetch_range
from .blocks import BLOCK, QUAD, page_address

_THREADS = tl.constexpr(128)
_SECTOR = tl.constexpr(8)
"""Entries of a table or a vector that arrive together."""


@triton.jit
def _prefetch_metadata(table: View, seq_lens: View, requests: tl.tensor, columns: tl.tensor) -> None:
    thread = tl.arange(0, _THREADS)
    prefetch(seq_lens.ptr + thread * _SECTOR * seq_lens.strides[0], thread * _SECTOR < requests)
    if tl.program_id(0) < 64:
        sector, sectors = tl.program_id(0) * _THREADS + thread, tl.maximum(tl.cdiv(columns, _SECTOR), 1)
        request, column = sector // sectors, sector % sectors * _SECTOR
        prefetch(table.ptr + request * table.strides[0] + column * table.strides[1], request < requests)


@triton.jit
def prefetch_batch(
    cache: View,
    pages: tl.tensor,
    table: View,
    seq_lens: View,
    requests: tl.tensor,
    columns: tl.tensor,
    RANKS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The metadata. Also the pages, if the batch is so small that it has no more quads than programs."""
    if S.overlap:
        if S.early == 1:
            small = tl.cdiv(columns, QUAD).to(tl.int64) * requests <= tl.minimum(tl.num_programs(0), 528)
        elif S.early == 2:
            small = (requests <= 16) & (tl.program_id(0) < 528)
        else:
            small = False
        if not small or S.early == 2:
            _prefetch_metadata(table, seq_lens, requests, columns)
        if small:
            thread = tl.arange(0, _THREADS)
            request, column = tl.program_id(0) % requests, tl.program_id(0) // requests * QUAD + thread // 32
            listed = (column < columns) & (thread % 32 == 0)
            length = tl.load(seq_lens.ptr + request * seq_lens.strides[0], cache_modifier=".cg")
            entry = table.ptr + request * table.strides[0] + column * table.strides[1]
            page = page_address(cache, tl.load(entry, listed, other=0, cache_modifier=".cg"), pages)
            BYTES: tl.constexpr = BLOCK * (
                72 if S.packed else 16 * cache.ptr.dtype.element_ty.primitive_bitwidth
            )
            dense = cache.strides[1] <= 128
            prefetch_range(page, BYTES, listed & dense & (column * (BLOCK * RANKS) < length))
