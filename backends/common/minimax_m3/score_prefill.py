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
from .blocks import (
    BLOCK,
    QUAD,
    block_count,
    store_scores,
)
from .prefetch import prefetch_batch
from .prefill_operands import as_operand, load_keys, load_queries
from .prefill_work import LOAD_STEPS, extent, find_stretch

TUNE = {}


@dataclass(frozen=True)
class Settings(KernelSettings):
    heads: int
    tile: int
    """Query vectors in one matrix product: 16 for each warp."""
    packed: bool
    fp8_dot: bool
    last_blocks: bool
    """A second launch, which mends each row's last block if that is not forced."""
    direct: bool
    """Queries go from memory straight to the matrix unit's registers, as words."""
    early: int
    pin: int


@triton.jit
def _store_tile(
    best: tl.tensor,
    vector: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    seen: tl.tensor,
    output: tl.tuple,
    S: tl.constexpr,
) -> None:
    score, first_row, init_blocks, local_blocks = output
    row = _row_of(vector, S)
    rows = score.ptr + (vector - row * S.heads) * score.strides[0] + (row - first_row) * score.strides[1]
    store_scores(rows[:, None] + block, best, mask, block, seen, init_blocks, local_blocks)


@triton.jit
def _row_of(vector: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (vector.to(tl.uint32) // S.heads).to(tl.int32)


@triton.jit
def _score_whole_blocks(q: View, quad: tl.tuple, span: tl.tuple, output: tl.tuple, S: tl.constexpr) -> None:
    """Every product counts. That is wrong only for a row's last block, which is usually forced."""
    cache, pages, entries, first_block, live_pages = quad
    first_vector, end_vector, visible_at_0 = span
    upcoming = load_queries(q, first_vector, end_vector, S)
    keys = load_keys(cache, pages, entries, live_pages, QUAD, S)
    for start in range(first_vector, end_vector, S.tile):
        queries, upcoming = as_operand(upcoming, S), load_queries(q, start + S.tile, end_vector, S)
        best = ()
        for slot in tl.static_range(QUAD):
            best += (tl.max(fp8.dot(queries, keys[slot]), 1),)
            if S.pin == 1 and 0 < slot and slot < 3:
                schedule_fence(best[slot - 1].to(tl.int32, bitcast=True) == 0x7F800001)
            if S.pin == 2 and slot == 2:
                schedule_fence(tl.maximum(best[0], best[1]).to(tl.int32, bitcast=True) == 0x7F800001)
            if S.pin == 3 and slot == 1:
                schedule_fence(tl.maximum(best[0], best[1]).to(tl.int32, bitcast=True) == 0x7F800001)
        scores = tl.join(tl.join(best[0], best[2]), tl.join(best[1], best[3])).reshape(S.tile, QUAD)

        vector, block = start + tl.arange(0, S.tile), first_block + tl.arange(0, QUAD)
        seen = block_count(visible_at_0 + _row_of(vector, S))[:, None]
        stored = (vector < end_vector)[:, None] & (block < first_block + live_pages)
        _store_tile(scores, vector, block, stored, seen, output, S)


@triton.jit
def _score_last_blocks(q: View, quad: tl.tuple, span: tl.tuple, output: tl.tuple, S: tl.constexpr) -> None:
    """For the rows that end within each page. Masks in the main loop would slow it by a third."""
    cache, pages, entries, first_block, live_pages = quad
    first_vector, end_vector, visible_at_0 = span
    for slot in range(tl.minimum(live_pages, QUAD)):
        first_ending = ((first_block + slot) * BLOCK + 1).to(tl.int64) - visible_at_0
        first = tl.maximum(first_ending * S.heads, first_vector)
        end = tl.minimum((first_ending + BLOCK) * S.heads, end_vector)
        if first < end:
            entry = View(entries.ptr + slot * entries.strides[0], entries.strides)
            keys = load_keys(cache, pages, entry, 1, 1, S)[0]
            for start in range(first.to(tl.int32), end.to(tl.int32), S.tile):
                dots = fp8.dot(as_operand(load_queries(q, start, end.to(tl.int32), S), S), keys)
                vector, block = start + tl.arange(0, S.tile), first_block + slot
                last_token = _row_of(vector, S) - first_ending.to(tl.int32)
                best = tl.max(tl.where(tl.arange(0, BLOCK) <= last_token[:, None], dots, -float("inf")), 1)
                _store_tile(best[:, None], vector, block, (vector < end)[:, None], block + 1, output, S)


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
    if not S.last_blocks:
        prefetch_batch(cache, pages, table, seq_lens, requests, width, 1, S)
    follow_previous_kernel(S)
    batch = starts, seq_lens, requests, first_row, end_row, width
    output = score, first_row, init_blocks, local_blocks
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
            entry = table.ptr + request * table.strides[0] + first_block * table.strides[1]
            keys = cache, pages, View(entry, (table.strides[1],)), first_block, blocks - first_block
            span = first_vector, end_vector, length - end + 1  # The last is what a row 0 would see.
            if S.last_blocks:
                _score_last_blocks(q, keys, span, output, S)
            else:
                _score_whole_blocks(q, keys, span, output, S)

        is_last = first_block + QUAD >= blocks
        request, quad = request + is_last, tl.where(is_last, 0, quad + 1)
        steps, tile = steps - (stop - tile), -LOAD_STEPS


@cache
def _launcher(
    query_dtype: torch.dtype, cache_dtype: torch.dtype, heads: int, last_blocks: bool, words: bool
) -> Launcher[Settings]:
    fp8_dot = torch.bfloat16 not in (query_dtype, cache_dtype)
    warps = TUNE.get("warps", 4 if fp8_dot or torch.version.hip else 8)
    settings = Settings(
        heads=max(heads, 1),
        tile=16 * warps,
        packed=cache_dtype == torch.uint8,
        fp8_dot=fp8_dot,
        last_blocks=last_blocks,
        direct=fp8_dot and words,
        pin=TUNE.get("pin", 0),
        early=TUNE.get("early", 1),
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
    has_work = pages and requests and heads and width and end_row > first_row
    for last_blocks in (False,) if local_blocks else (False, True):
        launch = _launcher(q_idx.dtype, index_cache.dtype, heads, last_blocks, words)
        resident = multiprocessors(q_idx.device) * (2 if launch.settings.fp8_dot else 1)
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
