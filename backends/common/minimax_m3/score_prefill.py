"""Prefill scores: bound by the matrix units.

A program holds a quad of pages in shared memory, unpacked once, and streams a span of queries past them.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import minimax_m3

from ..launch import (
    AlignedView,
    KernelSettings,
    Launcher,
    View,
    follow_previous_kernel,
    multiprocessors,
)
from ..ptx import compute_now
from . import nvfp4
from .blocks import (
    BLOCK,
    QUAD,
    WIDTH,
    block_count,
    fixed_score,
    is_scored,
    load_count,
    operand_order,
    page_address,
)

LANES = tl.constexpr(32)
TUNE = {}


@dataclass(frozen=True)
class Settings(KernelSettings):
    heads: int
    tile: int
    """Query vectors in one matrix product."""
    packed: bool
    fp8_dot: bool
    masks_tail: bool
    direct: bool
    warps: int
    stages: int
    min_span: int
    pages_per_dot: int
    pin: bool


@triton.jit
def _extent(batch: tl.tuple, request: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A request's first and end row within the window, its length at that end, and its tiles and quads."""
    starts, seq_lens, requests, first_row, end_row, width = batch
    live = request < requests
    owned_end = load_count(starts, request + 1, live)
    first = tl.maximum(load_count(starts, request, live), first_row)
    end = tl.minimum(owned_end, end_row)
    length = load_count(seq_lens, request, live) - (owned_end - end)
    tiles = tl.cdiv(tl.maximum(end - first, 0) * S.heads, S.tile)
    return first, end, length, tiles, tl.cdiv(tl.minimum(block_count(length), width), QUAD)


@triton.jit
def _choose_span(batch: tl.tuple, jobs_wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The tiles of a job."""
    steps = 0.0
    for start in range(0, batch[2], LANES):
        _, _, _, tiles, quads = _extent(batch, start + tl.arange(0, LANES), S)
        steps += tl.sum(tiles.to(tl.float32) * quads)
    return tl.maximum(tl.ceil(steps / jobs_wanted).to(tl.int32), S.min_span)


@triton.jit
def _find_job(batch: tl.tuple, span: tl.tensor, job: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The request that a job belongs to, and the job's number within it. Past the last, `requests` or more."""
    request, before, total = 0, 0, 0
    for start in range(0, batch[2], LANES):
        _, _, _, tiles, quads = _extent(batch, start + tl.arange(0, LANES), S)
        ends = total + tl.cumsum(tl.cdiv(tiles, span) * quads)
        request += tl.sum((ends <= job).to(tl.int32))
        before = tl.maximum(before, tl.max(tl.where(ends <= job, ends, 0)))
        total = tl.max(ends)
    return request, job - before


@triton.jit
def _load_page(
    cache: View,
    entries: tl.tensor,
    stride: tl.tensor,
    block: tl.tensor,
    last: tl.tensor,
    pages: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The keys of a page as a matrix operand, `[dimensions, tokens]`."""
    page = page_address(cache, tl.load(entries + tl.minimum(block, last) * stride), pages)
    token = tl.arange(0, BLOCK)
    if S.pages_per_dot == 2:
        second = page_address(cache, tl.load(entries + tl.minimum(block + 1, last) * stride), pages)
        page = tl.where(tl.arange(0, 2 * BLOCK) < BLOCK, page, second)
        token = tl.arange(0, 2 * BLOCK) % BLOCK
    if S.packed:
        keys = nvfp4.unpack(nvfp4.load_packed(nvfp4.addresses(page, token), 0, ""))
    else:
        keys = tl.load((page + token * cache.strides[1])[:, None] + tl.arange(0, WIDTH))
    return keys.to(tl.float8e4nv if S.fp8_dot else tl.bfloat16).T


@triton.jit
def _load_queries(q: View, first: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, S.tile)
    if S.direct:
        index = (
            index // (16 * S.warps) * (16 * S.warps)
            + index // 8 % S.warps * 16
            + index // (8 * S.warps) % 2 * 8
            + index % 8
        )
    vector = tl.minimum(first + index, end - 1).to(tl.uint32)
    at = q.ptr + (vector // S.heads) * q.strides[0] + (vector % S.heads) * q.strides[1]
    if S.direct:
        words = at.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 16)
        return tl.join(tl.load(words), tl.load(words + 16))
    else:
        return tl.load(at[:, None] + tl.arange(0, WIDTH))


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
    jobs_wanted: tl.int32,
    S: tl.constexpr,
) -> None:
    follow_previous_kernel(S)
    batch = starts, seq_lens, requests, first_row, end_row, width
    span = _choose_span(batch, jobs_wanted, S)
    job = tl.program_id(0)
    request, number = _find_job(batch, span, job, S)
    while request < requests:
        first, end, length, tiles, quads = _extent(batch, request, S)
        first_block, last_block = number % quads * QUAD, tl.minimum(block_count(length), width) - 1
        piece = tl.cdiv(tiles, tl.cdiv(tiles, span)) * S.tile
        end_vector = end * S.heads - number // quads * piece
        first_seeing = tl.maximum(end - (length - first_block * BLOCK), first)
        first_vector = tl.maximum(end_vector - piece, first_seeing * S.heads)
        if first_vector < end_vector:
            entries = table.ptr + request * table.strides[0]
            keys = ()
            for slot in tl.static_range(0, QUAD, S.pages_per_dot):
                loaded = _load_page(
                    cache, entries, table.strides[1], first_block + slot, last_block, pages, S
                )
                if S.direct:
                    loaded = (
                        loaded.T.reshape(BLOCK * S.pages_per_dot, 2, 4, 4, 4)
                        .permute(0, 1, 3, 2, 4)
                        .reshape(BLOCK * S.pages_per_dot, WIDTH)
                        .T
                    )
                keys += (loaded,)
            if S.direct:
                upcoming = _load_queries(q, first_vector, end_vector, S)
            for start in tl.range(first_vector, end_vector, S.tile, num_stages=S.stages):
                if S.direct:
                    words = upcoming.reshape(S.tile, 4, 4, 2).permute(0, 1, 3, 2)
                    upcoming = _load_queries(q, start + S.tile, end_vector, S)
                    queries = operand_order(nvfp4.words_to_fp8(words).reshape(S.tile, WIDTH))
                    queries = (
                        queries.reshape(S.tile // 16 // S.warps, 2, S.warps, 8, WIDTH)
                        .permute(0, 2, 1, 3, 4)
                        .reshape(S.tile, WIDTH)
                    )
                else:
                    queries = _load_queries(q, start, end_vector, S).to(keys[0].dtype)
                vector = start + tl.arange(0, S.tile)
                row = (vector.to(tl.uint32) // S.heads).to(tl.int32)
                visible = length - (end - 1 - row)
                best = ()
                for part in tl.static_range(QUAD // S.pages_per_dot):
                    dots = tl.dot(queries, keys[part])
                    if S.masks_tail:
                        token = (first_block + part) * BLOCK + tl.arange(0, BLOCK)
                        if (first_block + part + 1) * BLOCK > length - (end - 1 - start // S.heads):
                            dots = tl.where(token < visible[:, None], dots, -float("inf"))
                    if S.pages_per_dot == 2:
                        best += tl.split(tl.max(dots.reshape(S.tile, 2, BLOCK), 2))
                    else:
                        best += (tl.max(dots, 1),)
                    if S.pin:
                        compute_now(best[len(best) - 1])
                scores = tl.join(tl.join(best[0], best[2]), tl.join(best[1], best[3])).reshape(S.tile, QUAD)
                block, seen = first_block + tl.arange(0, QUAD), block_count(visible)[:, None]
                head = vector - row * S.heads
                cells = (score.ptr + head * score.strides[0] + (row - first_row) * score.strides[1])[
                    :, None
                ] + block
                live = (vector < end_vector)[:, None] & (block <= last_block)
                scored = is_scored(block, seen, init_blocks, local_blocks)
                tl.store(cells, scores, live & scored)
                tl.store(cells, fixed_score(block, seen, local_blocks), live & ~scored)
        job += tl.num_programs(0)
        request, number = _find_job(batch, span, job, S)


@cache
def _launcher(query_dtype: torch.dtype, cache_dtype: torch.dtype, heads: int, masks_tail: bool) -> Launcher:
    warps = TUNE.get("warps", 8)
    settings = Settings(
        heads=heads,
        tile=TUNE.get("tile", 16 * warps),
        packed=cache_dtype == torch.uint8,
        fp8_dot=torch.bfloat16 not in (query_dtype, cache_dtype),
        masks_tail=masks_tail,
        direct=TUNE.get("direct", False),
        warps=warps,
        stages=1 if TUNE.get("direct") else TUNE.get("stages", 2),
        min_span=TUNE.get("min_span", 512) // TUNE.get("tile", 16 * warps),
        pin=TUNE.get("pin", True),
        pages_per_dot=TUNE.get("pages_per_dot", 1),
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
    launch = _launcher(q_idx.dtype, index_cache.dtype, heads, local_blocks == 0)
    settings = launch.settings
    jobs_wanted = multiprocessors(q_idx.device) * TUNE.get("jobs", 8)
    spans = -(-(end_row - first_row) * heads // (settings.tile * settings.min_span)) + requests - 1
    programs = min(spans * -(-width // 4), jobs_wanted * 5 // 4) if pages and requests and heads else 0
    launch(
        (programs, 1, 1),
        (q_idx, index_cache, score, block_table, cu_seqlens_q, seq_lens),
        *(requests, first_row, end_row, pages, width, init_blocks, local_blocks, jobs_wanted),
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
