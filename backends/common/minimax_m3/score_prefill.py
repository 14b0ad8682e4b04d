"""Prefill scores: bound by the matrix units.

A program holds a quad of pages in shared memory, unpacked once, and streams tiles of queries past them.
It masks no token, which is wrong only for a row's last block. That block is usually forced. If it is not,
a second kernel mends it.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import minimax_m3

from .. import fp8
from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from .blocks import BLOCK, QUAD, block_count, prefetch_metadata, store_scores
from .prefill_operands import as_operand, load_keys, load_queries
from .prefill_work import LOAD_STEPS, extent, find_stretch


@dataclass(frozen=True)
class Settings(KernelSettings):
    heads: int
    tile: int
    """Query vectors in one matrix product: 16 for each warp."""
    packed: bool
    fp8_dot: bool
    direct: bool
    """Queries go from memory straight to the matrix unit's registers, as words."""


@triton.jit
def _table_from(table: View, request: tl.tensor, block: tl.tensor) -> View:
    return View(table.ptr + request * table.strides[0] + block * table.strides[1], (table.strides[1],))


@triton.jit
def _rows_of_tile(score: View, first_row: tl.tensor, vector: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each query vector's row, and where its scores begin."""
    row = (vector.to(tl.uint32) // S.heads).to(tl.int32)
    return row, score.ptr + (
        (vector - row * S.heads) * score.strides[0] + (row - first_row) * score.strides[1]
    )


@triton.jit
def _best_products(queries: tl.tensor, keys: tl.tuple) -> tl.tensor:
    """`[tile, 4 pages]`."""
    best: tl.tuple = ()
    for slot in tl.static_range(QUAD):
        best += (tl.max(fp8.dot(queries, keys[slot]), 1),)
    return tl.join(tl.join(best[0], best[2]), tl.join(best[1], best[3])).reshape(queries.shape[0], QUAD)


@triton.jit
def _score_prefill(
    q: AlignedView,
    cache: AlignedView,
    score: View,
    table: View,
    starts: View,
    seq_lens: View,
    requests: tl.int32,
    first_row: tl.int32,
    end_row: tl.int32,
    pages: tl.int32,
    width: tl.int32,
    init_blocks: tl.int32,
    local_blocks: tl.int32,
    S: tl.constexpr,
) -> None:
    prefetch_metadata(table, seq_lens, requests, width)
    follow_previous_kernel(S)
    batch = starts, seq_lens, requests, first_row, end_row, width
    request, quad, tile, steps = find_stretch(batch, S)
    while (steps > 0) & (request < requests):
        # Find this program's tiles. They count back from the request's last row, which sees every quad.
        rows, end, length, blocks = extent(batch, request)
        first_block = quad * QUAD
        seeing = tl.minimum(rows, length - first_block * BLOCK) * S.heads
        stop = tl.minimum(tl.cdiv(seeing, S.tile), tile + steps).to(tl.int32) if blocks > 0 else tile
        start = end * S.heads - tl.minimum(stop * S.tile, seeing)
        end_vector = end * S.heads - tl.maximum(tile, 0) * S.tile

        if stop > tl.maximum(tile, 0):
            upcoming = load_queries(q, start, end_vector, S)
            keys = load_keys(
                cache, pages, _table_from(table, request, first_block), blocks - first_block, QUAD, S
            )
            while start < end_vector:
                queries, upcoming = as_operand(upcoming, S), load_queries(q, start + S.tile, end_vector, S)
                vector = start + tl.arange(0, S.tile)
                best = _best_products(queries, keys)
                row, cells = _rows_of_tile(score, first_row, vector, S)
                block, seen = first_block + tl.arange(0, QUAD), block_count(length - end + 1 + row)[:, None]
                stored = (vector < end_vector)[:, None] & (block < blocks)
                store_scores(cells[:, None] + block, best, stored, block, seen, init_blocks, local_blocks)
                start += S.tile

        is_last = first_block + QUAD >= blocks
        request, quad = request + is_last, tl.where(is_last, 0, quad + 1)
        steps, tile = steps - (stop - tile), -LOAD_STEPS


@triton.jit
def _mend_last_blocks(
    q: AlignedView,
    cache: AlignedView,
    score: View,
    table: View,
    starts: View,
    seq_lens: View,
    requests: tl.int32,
    first_row: tl.int32,
    end_row: tl.int32,
    pages: tl.int32,
    width: tl.int32,
    init_blocks: tl.int32,
    local_blocks: tl.int32,
    S: tl.constexpr,
) -> None:
    """Programs take turns at a request's last blocks, and score each for the rows that end within it."""
    follow_previous_kernel(S)
    request = tl.program_id(0)
    rows, end, length, blocks = extent((starts, seq_lens, requests, first_row, end_row, width), request)
    for block in range(tl.maximum(length - rows, 0) // BLOCK + tl.program_id(1), blocks, tl.num_programs(1)):
        keys = load_keys(cache, pages, _table_from(table, request, block), 1, 1, S)[0]
        later_tokens = length - block * BLOCK
        end_vector = (end - tl.maximum(later_tokens - BLOCK, 0)) * S.heads
        for start in range((end - tl.minimum(later_tokens, rows)) * S.heads, end_vector, S.tile):
            vector = start + tl.arange(0, S.tile)
            row, cells = _rows_of_tile(score, first_row, vector, S)
            dots = fp8.dot(as_operand(load_queries(q, start, end_vector, S), S), keys)
            visible = tl.arange(0, BLOCK) <= (row - end + later_tokens)[:, None]
            best = tl.max(tl.where(visible, dots, -float("inf")), 1)
            store_scores(
                cells + block, best, vector < end_vector, block, block + 1, init_blocks, local_blocks
            )


@cache
def _launchers(
    query_dtype: torch.dtype, cache_dtype: torch.dtype, heads: int, words: bool
) -> list[Launcher[Settings]]:
    fp8_dot = torch.bfloat16 not in (query_dtype, cache_dtype)
    # Only one program's bf16 keys fit on a multiprocessor, so it gets twice the warps.
    warps = 4 if fp8_dot or torch.version.hip else 8
    settings = Settings(max(heads, 1), 16 * warps, cache_dtype == torch.uint8, fp8_dot, fp8_dot and words)
    return [
        Launcher(kernel, settings, num_warps=warps, num_stages=1)
        for kernel in (_score_prefill, _mend_last_blocks)
    ]


def score_rows(
    q_idx: Tensor,
    index_cache: Tensor,
    score: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    width: int,
    first_row: int,
    end_row: int,
) -> None:
    """Score the rows of a window. Row `first_row` goes to row 0 of `score`."""
    heads, requests, pages = q_idx.shape[1], cu_seqlens_q.shape[0] - 1, index_cache.shape[0]
    row_stride, head_stride, _ = q_idx.stride()
    words = (q_idx.data_ptr() | row_stride | head_stride) % 4 == 0
    scan, mend = _launchers(q_idx.dtype, index_cache.dtype, heads, words)
    has_work = pages and requests and heads and width and end_row > first_row
    programs = multiprocessors(q_idx.device) * (2 if scan.settings.fp8_dot else 1) if has_work else 0
    tensors = q_idx, index_cache, score, block_table, cu_seqlens_q, seq_lens
    scalars = requests, first_row, end_row, pages, width, init_blocks, local_blocks
    scan((programs, 1, 1), tensors, *scalars)
    if not local_blocks:
        mend((requests, -(-programs // max(requests, 1)), 1), tensors, *scalars)


def index_score_prefill(
    q_idx: Tensor,
    index_cache: Tensor,
    score: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    max_query_len: int,
    max_seq_len: int,
) -> None:
    width = minimax_m3.block_count(max_seq_len)
    score_rows(
        q_idx,
        index_cache,
        score,
        block_table,
        cu_seqlens_q,
        seq_lens,
        init_blocks,
        local_blocks,
        width,
        0,
        q_idx.shape[0],
    )
