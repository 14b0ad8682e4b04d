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

from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from ..ptx import prefetch
from . import nvfp4
from .blocks import BLOCK, QUAD, WIDTH, block_count, fixed_score, is_scored, operand_order, page_address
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
    least: int
    early: bool


@triton.jit
def _load_keys(cache: View, page: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The keys of a page as a matrix operand, `[dimensions, tokens]`."""
    token = tl.arange(0, BLOCK)
    if S.packed:
        keys = nvfp4.unpack(nvfp4.load_packed(nvfp4.addresses(page, token), 0, ""))
    else:
        keys = tl.load((page + token * cache.strides[1])[:, None] + tl.arange(0, WIDTH))
    if S.direct:  # The order that `_as_operand` gives the queries' dimensions.
        keys = keys.reshape(BLOCK, 2, 4, 4, 4).permute(0, 1, 3, 2, 4).reshape(BLOCK, WIDTH)
    return keys.to(tl.float8e4nv if S.fp8_dot else tl.bfloat16).T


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
    queries: tl.tensor, keys: tl.tuple, visible: tl.tensor, least_visible: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """`[tile, 4 pages]`. `visible` counts each query's tokens from the start of the quad."""
    best = ()
    for slot in tl.static_range(QUAD):
        dots = tl.dot(queries, keys[slot])
        if S.masks_tail:  # noqa: SIM102 - the first test is made while compiling
            if (slot + 1) * BLOCK > least_visible:
                dots = tl.where(slot * BLOCK + tl.arange(0, BLOCK) < visible[:, None], dots, -float("inf"))
        best += (tl.max(dots, 1),)
    return tl.join(tl.join(best[0], best[2]), tl.join(best[1], best[3])).reshape(S.tile, QUAD)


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
    if S.early:
        thread = tl.arange(0, 128)
        prefetch(seq_lens.ptr + thread * 8 * seq_lens.strides[0], thread * 8 < requests)
        prefetch(starts.ptr + thread * 8 * starts.strides[0], thread * 8 < requests)
        if tl.program_id(0) < 64:
            sector, sectors = tl.program_id(0) * 128 + thread, tl.cdiv(width, 8)
            at = table.ptr + sector // sectors * table.strides[0] + sector % sectors * 8 * table.strides[1]
            prefetch(at, sector // sectors < requests)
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
            keys = ()
            for slot in tl.static_range(QUAD):
                column = tl.minimum(first_block + slot, blocks - 1)
                page = tl.load(table.ptr + request * table.strides[0] + column * table.strides[1])
                keys += (_load_keys(cache, page_address(cache, page, pages), S),)

            for start in range(first_vector, end_vector, S.tile):
                queries, upcoming = _as_operand(upcoming, S), _load_queries(q, start + S.tile, end_vector, S)
                vector = start + tl.arange(0, S.tile)
                row = (vector.to(tl.uint32) // S.heads).to(tl.int32)
                visible_at_0 = length - end + 1 - first_block * BLOCK
                best = _best_products(queries, keys, visible_at_0 + row, visible_at_0 + start // S.heads, S)

                block, seen = first_block + tl.arange(0, QUAD), block_count(length - end + 1 + row)[:, None]
                at = (
                    score.ptr
                    + (vector - row * S.heads) * score.strides[0]
                    + (row - first_row) * score.strides[1]
                )
                stored = (vector < end_vector)[:, None] & (block < blocks)
                scored = is_scored(block, seen, init_blocks, local_blocks)
                tl.store(at[:, None] + block, best, stored & scored)
                tl.store(at[:, None] + block, fixed_score(block, seen, local_blocks), stored & ~scored)

        is_last = first_block + QUAD >= blocks
        request, quad = request + is_last, tl.where(is_last, 0, quad + 1)
        steps, tile = steps - (stop - tile), -S.load_steps


@cache
def _launcher(
    query_dtype: torch.dtype, cache_dtype: torch.dtype, heads: int, masks_tail: bool, words: bool
) -> Launcher[Settings]:
    fp8_dot = torch.bfloat16 not in (query_dtype, cache_dtype)
    warps = TUNE.get("warps", 4 if fp8_dot else 8)
    settings = Settings(
        heads=max(heads, 1),
        tile=16 * warps,
        packed=cache_dtype == torch.uint8,
        fp8_dot=fp8_dot,
        masks_tail=masks_tail,
        direct=fp8_dot and words,
        load_steps=TUNE.get("load_steps", 2),
        least=TUNE.get("least", 2),
        early=TUNE.get("early", True),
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
