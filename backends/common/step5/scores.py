"""The decode scorers: a scan of the cache, bound by memory.

A fixed number of programs share out the live tiles of keys, so the cost follows the lengths and not the
width of the scores. A key is read once for all the groups and draft tokens of its request.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import AlignedView, Launcher, View, follow_previous_kernel, multiprocessors
from .paged_scores import (
    TUNE,
    page_layout,
    prefetch_block,
    request_keys,
    score_block,
    score_settings,
)
from .shares import find_share

_REGION = tl.constexpr(step5.REGION_TOKENS)
_METADATA_ROWS = 512
_ROWS_AT_ONCE = tl.constexpr(_METADATA_ROWS)
_FILL_COLUMNS = tl.constexpr(1024)


class _Batch(NamedTuple):
    seq_lens: Any
    requests: Any
    rows: Any
    """Of each request."""
    limit: Any
    """No row has more keys."""


@triton.jit
def _key_count(
    batch: _Batch, request: tl.tensor, row: tl.tensor, live: tl.tensor, CACHE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The keys to score for a row of a request. Summaries are scored as far as the last row needs."""
    at = batch.seq_lens.ptr + request * batch.seq_lens.strides[0]
    if len(batch.seq_lens.strides) == 2:
        at += row * batch.seq_lens.strides[1]
    count = tl.maximum(tl.load(at, live, other=0, cache_modifier=CACHE), 0)
    if not S.scaled:
        count = tl.maximum(count - 1, 0) // _REGION + 1
    return tl.minimum(count, batch.limit).to(tl.int32)


@triton.jit
def _most_keys(
    batch: _Batch, request: tl.tensor, live: tl.tensor, CACHE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    count = _key_count(batch, request, 0, live, CACHE, S)
    if len(batch.seq_lens.strides) == 2:
        for row in range(1, S.groups):
            count = tl.maximum(count, _key_count(batch, request, row, live, CACHE, S))
    return count


@triton.jit
def _tiles_of(keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """An empty request counts as a tile, so that no program has to step over many of them."""
    return tl.maximum(keys - 1, 0) // S.tile + 1


@triton.jit
def _tiles(batch: _Batch, request: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(live, _tiles_of(_most_keys(batch, request, live, "", S), S), 0)


@triton.jit
def _likely_tiles(batch: _Batch, request: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(live, _tiles_of(_most_keys(batch, request, live, ".cg", S), S), 0)


@triton.jit
def _score_share(
    queries: View,
    weights: View,
    cache: View,
    table: View,
    scores: View,
    batch: _Batch,
    pages: tl.tensor,
    listed: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Neighbouring programs take the same keys for different blocks of rows, so that they meet in L2."""
    blocks = tl.cdiv(batch.rows, S.rows)
    first_row, rank, ranks = rank % blocks * S.rows, rank // blocks, ranks // blocks
    live_rows = tl.minimum(batch.rows - first_row, S.rows)
    if S.early and S.overlap:
        request, tile, remaining = find_share(_likely_tiles, batch, batch.requests, rank, ranks, S)
        if (remaining > 0) & (request < batch.requests):
            keys = request_keys(cache, pages, table, request, listed)
            end_key = tl.minimum(_most_keys(batch, request, True, ".cg", S), (tile + remaining) * S.tile)
            prefetch_block(queries, weights, keys, request * batch.rows + first_row, tile * S.tile, end_key, live_rows, S)
    follow_previous_kernel(S)

    request, tile, remaining = find_share(_tiles, batch, batch.requests, rank, ranks, S)
    while remaining > 0:
        count = _most_keys(batch, request, True, "", S)
        tiles = tl.minimum(_tiles_of(count, S) - tile, remaining)
        row_ends = count
        if len(batch.seq_lens.strides) == 2:
            row = first_row + tl.minimum(tl.arange(0, S.rows), live_rows - 1)
            row_ends = _key_count(batch, request, row, True, "", S)
        score_block(
            queries,
            weights,
            request_keys(cache, pages, table, request, listed),
            scores,
            request * batch.rows + first_row,
            tile * S.tile,
            tl.minimum((tile + tiles) * S.tile, count),
            row_ends,
            live_rows,
            S.rows,
            S.heads,
            S,
        )
        request, tile, remaining = request + 1, 0, remaining - tiles


@triton.jit
def _summary_scores(
    query: AlignedView,
    weights: View,
    mean: View,
    table: View,
    slots: View,
    seq_lens: View,
    scores: View,
    active: View,
    positions: View,
    current: View,
    lengths: View,
    topk_lengths: View,
    requests: tl.int32,
    query_len: tl.int32,
    pages: tl.int32,
    listed: tl.int32,
    capacity: tl.int32,
    S: tl.constexpr,
) -> None:
    batch = _Batch(seq_lens, requests, query_len * S.groups, capacity)
    rows = requests * batch.rows
    describers = tl.cdiv(rows, _ROWS_AT_ONCE)
    if tl.program_id(0) < describers:
        follow_previous_kernel(S)
        row = tl.program_id(0) * _ROWS_AT_ONCE + tl.arange(0, _ROWS_AT_ONCE)
        token, live = row // S.groups, row < rows
        is_active = tl.load(slots.ptr + token * slots.strides[0], live) >= 0
        length = tl.load(seq_lens.ptr + token // query_len * seq_lens.strides[0], live).to(tl.int64)
        position = tl.where(is_active, length - query_len + token % query_len, 0)
        region = tl.where(position < 0, position - (_REGION - 1), position) // _REGION
        tl.store(active.ptr + row, is_active, live)
        tl.store(positions.ptr + row, position, live)
        tl.store(current.ptr + row, region, live)
        tl.store(lengths.ptr + row, region + 1, live)
        tl.store(topk_lengths.ptr + row, region, live)
    else:
        rank, ranks = tl.program_id(0) - describers, tl.num_programs(0) - describers
        _score_share(query, weights, mean, table, scores, batch, pages, listed, rank, ranks, S)


@triton.jit
def _mqa_logits(
    q: AlignedView,
    weights: View,
    cache: View,
    table: View,
    seq_lens: View,
    logits: View,
    requests: tl.int32,
    pages: tl.int32,
    listed: tl.int32,
    width: tl.int32,
    S: tl.constexpr,
) -> None:
    batch = _Batch(seq_lens, requests, S.groups, listed)
    rank, ranks = tl.program_id(0), tl.num_programs(0)
    by_request = View(weights.ptr, (weights.strides[0] * S.groups, weights.strides[0], weights.strides[1]))
    _score_share(q, by_request, cache, table, logits, batch, pages, listed, rank, ranks, S)

    # Each row's tail is filled by as many programs as there are for it.
    rows = requests * S.groups
    parts = tl.maximum(ranks // rows, 1)
    for job in range(rank, rows * parts, ranks):
        row = job // parts
        count = _key_count(batch, row // S.groups, row % S.groups, True, "", S)
        cells = logits.ptr + row * logits.strides[0]
        for first in range((count // _FILL_COLUMNS + job % parts) * _FILL_COLUMNS, width, parts * _FILL_COLUMNS):
            column = first + tl.arange(0, _FILL_COLUMNS)
            tl.store(cells + column, -float("inf"), (column >= count) & (column < width))


@cache
def _launcher(
    groups: int, rows: int, heads: int, width: int, layout: tuple[int, int, int], scaled: bool
) -> tuple[Launcher, int, int]:
    """Also the blocks of a request's rows, and the programs that fit on a multiprocessor."""
    settings = score_settings(groups, rows, heads, width, layout, scaled)
    launch = Launcher(_mqa_logits if scaled else _summary_scores, settings, num_warps=TUNE.get("warps", 4), num_stages=1, maxnreg=TUNE.get("regs"))
    return launch, -(-rows // settings.rows), TUNE.get("ctas", 4)


def _programs(launch: Launcher, blocks: int, resident: int, requests: int, keys: int) -> int:
    tiles = requests * max(-(-keys // launch.settings.tile), 1)
    return min(tiles, max(resident // blocks, 1)) * blocks


def summary_scores_decode(
    query: Tensor,
    weights: Tensor,
    mean: Tensor,
    block_table: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    capacity: int,
    *,
    num_sms: int | None,
    row_groups: int,
    query_len: int,
    out: tuple[Tensor, step5.DecodeMetadata],
) -> None:
    scores, (active, positions, current, lengths, _, topk_lengths, _) = out
    (tokens, _, heads, width), (pages, page_keys, _) = query.shape, mean.shape
    requests, listed = tokens // query_len, min(capacity, block_table.shape[1] * page_keys)
    launch, blocks, resident = _launcher(
        row_groups, query_len * row_groups, heads, width, page_layout(mean), False
    )
    describers = -(-tokens * row_groups // _METADATA_ROWS)
    resident = resident * multiprocessors(query.device) - describers
    launch(
        (describers + _programs(launch, blocks, resident, requests, capacity), 1, 1),
        (query, weights, mean, block_table, slots, seq_lens, scores)
        + (active, positions, current, lengths, topk_lengths),
        *(requests, query_len, pages, listed, capacity),
    )


def paged_mqa_logits(
    q: Tensor,
    kv_fused: Tensor,
    weights: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    *,
    schedule_meta: object,
    out: Tensor,
) -> None:
    (requests, rows, heads, width), (pages, page_keys, _, _) = q.shape, kv_fused.shape
    if not rows:
        return
    listed = min(max_seq_len, block_tables.shape[1] * page_keys)
    launch, blocks, resident = _launcher(rows, rows, heads, width, page_layout(kv_fused), True)
    launch(
        (_programs(launch, blocks, resident * multiprocessors(q.device), requests, max_seq_len), 1, 1),
        (q, weights, kv_fused, block_tables, seq_lens, out),
        *(requests, pages, listed, max_seq_len),
    )
