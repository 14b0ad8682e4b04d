"""Prefill scores: bound by the matrix units.

A program holds a quad of pages in shared memory, unpacked once, and streams tiles of queries past them.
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
from ..ptx import schedule_fence
from . import nvfp4
from .blocks import (
    BLOCK,
    QUAD,
    WIDTH,
    block_count,
    operand_order,
    page_address,
    prefetch_metadata,
    store_scores,
)
from .prefill_work import extent, find_stretch

TUNE = {}


@dataclass(frozen=True)
class Settings(KernelSettings):
    heads: int
    tile: int
    """Query vectors in one matrix product: 16 for each warp."""
    packed: bool
    fp8_dot: bool
    masks_tail: bool
    direct: bool
    """Queries go from memory straight to the matrix unit's registers, as words."""
    load_steps: int


@triton.jit
def _load_quad(
    cache: View,
    pages: tl.tensor,
    entries: tl.tensor,
    stride: tl.tensor,
    live_pages: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The keys of each page, as a matrix operand. Each stage ends before the next, so that its loads overlap."""
    token, ids, loaded, operands = tl.arange(0, BLOCK), (), (), ()
    for slot in tl.static_range(QUAD):
        ids += (tl.load(entries + tl.minimum(slot, live_pages - 1) * stride),)
    for slot in tl.static_range(QUAD):
        page = page_address(cache, ids[slot], pages)
        if S.packed:
            loaded += (nvfp4.load_packed(nvfp4.addresses(page, token), 0, ""),)
        else:
            loaded += (tl.load((page + token * cache.strides[1])[:, None] + tl.arange(0, WIDTH)),)
    for slot in tl.static_range(QUAD):
        keys = nvfp4.unpack(loaded[slot]) if S.packed else loaded[slot]
        if S.direct:  # The order that `_as_operand` gives the queries' dimensions.
            keys = keys.reshape(BLOCK, 2, 4, 4, 4).permute(0, 1, 3, 2, 4).reshape(BLOCK, WIDTH)
        operands += (fp8.convert(keys, tl.float8e4nv if S.fp8_dot else tl.bfloat16).T,)
    return operands


@triton.jit
def _load_queries(q: View, first: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    WARPS: tl.constexpr = S.tile // 16
    index = tl.arange(0, S.tile)
    if S.direct:  # A load gives a warp 8 rows in turn, and the matrix unit gives it 16.
        index = index // 8 % WARPS * 16 + index // (8 * WARPS) * 8 + index % 8
    vector = tl.minimum(first + index, end - 1).to(tl.uint32)
    at = q.ptr + (vector // S.heads) * q.strides[0] + (vector % S.heads) * q.strides[1]
    if S.direct:
        words = at.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 16)
        return tl.join(tl.load(words), tl.load(words + 16))
    else:
        return tl.load(at[:, None] + tl.arange(0, WIDTH))


@triton.jit
def _as_operand(loaded: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.direct:
        words = loaded.reshape(S.tile, 4, 4, 2).permute(0, 1, 3, 2)
        queries = operand_order(nvfp4.words_to_fp8(words).reshape(S.tile, WIDTH))
        return queries.reshape(2, S.tile // 16, 8, WIDTH).permute(1, 0, 2, 3).reshape(S.tile, WIDTH)
    else:
        return loaded.to(tl.float8e4nv if S.fp8_dot else tl.bfloat16)


@triton.jit
def _best_products(
    queries: tl.tensor, keys: tl.tuple, visible: tl.tensor, positive: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """`[tile, 4 pages]`. `visible` counts each query's tokens from the start of the quad."""
    best = ()
    for slot in tl.static_range(QUAD):
        dots = fp8.dot(queries, keys[slot])
        if MASKED:
            # Bits 1 and 2 of a token name its thread. Without them it is a constant, and needs no register.
            token = tl.arange(0, BLOCK)
            dots = tl.where(slot * BLOCK + (token & ~6) < visible[:, None] - (token & 6), dots, -float("inf"))
        best += (tl.max(dots, 1),)
        if MASKED and queries.dtype == tl.float8e4nv:
            schedule_fence(positive == -slot)
    return tl.join(tl.join(best[0], best[2]), tl.join(best[1], best[3])).reshape(queries.shape[0], QUAD)


@triton.jit
def _score_tiles(
    q: View,
    upcoming: tl.tensor,
    keys: tl.tuple,
    first_vector: tl.tensor,
    end_vector: tl.tensor,
    place: tl.tuple,
    output: tl.tuple,
    S: tl.constexpr,
) -> None:
    """`place` holds the quad's first block, the request's blocks, and the tokens that its row 0 would see."""
    first_block, blocks, visible_at_0 = place
    score, first_row, init_blocks, local_blocks = output
    first_clear = (((first_block + QUAD) * BLOCK - visible_at_0).to(tl.int64)) * S.heads
    start = first_vector
    for phase in tl.static_range(0 if S.masks_tail else 1, 2):  # First the rows that end inside the quad.
        stop = end_vector if phase else tl.minimum(tl.maximum(first_clear, 0), end_vector).to(tl.int32)
        while start < stop:
            queries, upcoming = _as_operand(upcoming, S), _load_queries(q, start + S.tile, end_vector, S)
            vector = start + tl.arange(0, S.tile)
            row = (vector.to(tl.uint32) // S.heads).to(tl.int32)
            best = _best_products(queries, keys, visible_at_0 + row - first_block * BLOCK, stop, phase == 0)

            block, seen = first_block + tl.arange(0, QUAD), block_count(visible_at_0 + row)[:, None]
            offset = (vector - row * S.heads) * score.strides[0] + (row - first_row) * score.strides[1]
            stored = (vector < end_vector)[:, None] & (block < blocks)
            store_scores(
                (score.ptr + offset)[:, None] + block, best, stored, block, seen, init_blocks, local_blocks
            )
            start += S.tile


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
        # Tiles are counted back from the request's last row, which sees every quad.
        rows, end, length, blocks = extent(batch, request)
        first_block = quad * QUAD
        seeing = tl.minimum(rows, length - first_block * BLOCK) * S.heads
        stop = tl.minimum(tl.cdiv(seeing, S.tile), tile + steps).to(tl.int32) if blocks > 0 else tile
        first_vector = end * S.heads - tl.minimum(stop * S.tile, seeing)
        end_vector = end * S.heads - tl.maximum(tile, 0) * S.tile
        if stop > tl.maximum(tile, 0):
            upcoming = _load_queries(q, first_vector, end_vector, S)
            entries = table.ptr + request * table.strides[0] + first_block * table.strides[1]
            keys = _load_quad(cache, pages, entries, table.strides[1], blocks - first_block, S)
            place, output = (
                (first_block, blocks, length - end + 1),
                (score, first_row, init_blocks, local_blocks),
            )
            _score_tiles(q, upcoming, keys, first_vector, end_vector, place, output, S)

        is_last = first_block + QUAD >= blocks
        request, quad = request + is_last, tl.where(is_last, 0, quad + 1)
        steps, tile = steps - (stop - tile), -S.load_steps


@cache
def _launcher(
    query_dtype: torch.dtype, cache_dtype: torch.dtype, heads: int, masks_tail: bool, words: bool
) -> Launcher[Settings]:
    fp8_dot = torch.bfloat16 not in (query_dtype, cache_dtype)
    warps = TUNE.get("warps", 4 if fp8_dot or torch.version.hip else 8)
    settings = Settings(
        heads=max(heads, 1),
        tile=16 * warps,
        packed=cache_dtype == torch.uint8,
        fp8_dot=fp8_dot,
        masks_tail=masks_tail,
        direct=fp8_dot and words,
        load_steps=TUNE.get("load_steps", 2),
    )
    return Launcher(_score_prefill, settings, num_warps=warps, num_stages=1, maxnreg=TUNE.get("regs"))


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
    launch = _launcher(q_idx.dtype, index_cache.dtype, heads, local_blocks == 0, words)
    resident = multiprocessors(q_idx.device) * TUNE.get("ctas", 2 if launch.settings.fp8_dot else 1)
    has_work = pages and requests and heads and width and end_row > first_row
    launch(
        (resident if has_work else 0, 1, 1),
        (q_idx, index_cache, score, block_table, cu_seqlens_q, seq_lens),
        *(requests, first_row, end_row, pages, width, init_blocks, local_blocks),
    )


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
