"""The decode scorers: a scan of the cache, bound by memory.

A fixed number of programs share out the live tiles of keys, so the cost follows the lengths and not the
width of the scores. A key is read once for all the groups and draft tokens of its request.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import PAST_L1, THROUGH_L1, AlignedView, Launcher, View, follow_previous_kernel, multiprocessors
from .key_tiles import (
    TILE,
    PageLayout,
    page_layout,
    prefetch_keys,
    request_keys,
    tile_count,
)
from .paged_scores import REGION_BITS, Block, ScoreSettings, prefetch_queries, score_block, score_launcher
from .shares import find_share

_METADATA_ROWS = tl.constexpr(512)
_FILL_COLUMNS = tl.constexpr(1024)
_FEW_REQUESTS = tl.constexpr(16)


class _Batch(NamedTuple):
    seq_lens: Any
    requests: Any
    limit: Any
    """No row has more keys."""


@triton.jit
def _row_keys(
    batch: _Batch,
    request: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
    CACHE: tl.constexpr = THROUGH_L1,
) -> tl.tensor:
    """The keys to score for a row. Summaries are scored as far as the request's last row needs."""
    at = batch.seq_lens.ptr + request * batch.seq_lens.strides[0]
    if len(batch.seq_lens.strides) == 2:
        at += row * batch.seq_lens.strides[1]
    count = tl.maximum(tl.load(at, live, other=0, cache_modifier=CACHE), 0)
    if not S.scaled:
        count = (tl.maximum(count - 1, 0) >> REGION_BITS) + 1
    return tl.minimum(count, batch.limit).to(tl.int32)


@triton.jit
def _most_keys(
    batch: _Batch, request: tl.tensor, live: tl.tensor, S: tl.constexpr, CACHE: tl.constexpr = THROUGH_L1
) -> tl.tensor:
    count = _row_keys(batch, request, 0, live, S, CACHE)
    if len(batch.seq_lens.strides) == 2:
        for row in range(1, S.request_rows):
            count = tl.maximum(count, _row_keys(batch, request, row, live, S, CACHE))
    return count


@triton.jit
def _tiles(batch: _Batch, request: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(live, tile_count(_most_keys(batch, request, live, S)), 0)


@triton.jit
def _likely_tiles(batch: _Batch, request: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(live, tile_count(_most_keys(batch, request, live, S, PAST_L1)), 0)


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
    BLOCKS: tl.constexpr = (S.request_rows + S.block_rows - 1) // S.block_rows
    first_row, rank, ranks = rank % BLOCKS * S.block_rows, rank // BLOCKS, ranks // BLOCKS
    rows = tl.minimum(-first_row + S.request_rows, S.block_rows)

    # A small batch is bound by its chain of loads. Walk the chain while the previous kernel still runs: the
    # metadata may be stale, so this only prefetches, and it goes round L1.
    if (batch.requests <= _FEW_REQUESTS) & S.overlap:
        request, tile, remaining = find_share(_likely_tiles, batch, batch.requests, rank, ranks, S)
        if (remaining > 0) & (request < batch.requests):
            end_key = tl.minimum((tile + remaining) * TILE, _most_keys(batch, request, True, S, PAST_L1))
            prefetch_queries(Block(queries, weights, scores, request * S.request_rows + first_row, rows), S)
            prefetch_keys(request_keys(cache, pages, table, request, listed, end_key), tile * TILE, S)
    follow_previous_kernel(S)

    request, tile, remaining = find_share(_tiles, batch, batch.requests, rank, ranks, S)
    while remaining > 0:
        count = _most_keys(batch, request, True, S)
        tiles = tl.minimum(tile_count(count) - tile, remaining)
        row_ends, end_key = count, tl.minimum((tile + tiles) * TILE, count)
        if len(batch.seq_lens.strides) == 2:
            row = first_row + tl.minimum(tl.arange(0, S.block_rows), rows - 1)
            row_ends = _row_keys(batch, request, row, True, S)
        block = Block(queries, weights, scores, request * S.request_rows + first_row, rows)
        keys = request_keys(cache, pages, table, request, listed, end_key)
        score_block(block, keys, tile * TILE, end_key, row_ends, S.block_rows, S.heads, S)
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
    pages: tl.int32,
    listed: tl.int32,
    capacity: tl.int32,
    S: tl.constexpr,
) -> None:
    """The first programs write the metadata, and the others score."""
    QUERY_LEN: tl.constexpr = S.request_rows // S.groups
    rows = requests * S.request_rows
    describers = tl.cdiv(rows, _METADATA_ROWS)
    if tl.program_id(0) < describers:
        follow_previous_kernel(S)
        row = tl.program_id(0) * _METADATA_ROWS + tl.arange(0, _METADATA_ROWS)
        token, live = row // S.groups, row < rows
        is_active = tl.load(slots.ptr + token * slots.strides[0], live) >= 0
        length = tl.load(seq_lens.ptr + token // QUERY_LEN * seq_lens.strides[0], live).to(tl.int64)
        position = tl.where(is_active, length - QUERY_LEN + token % QUERY_LEN, 0)
        region = position >> REGION_BITS
        tl.store(active.ptr + row, is_active, live)
        tl.store(positions.ptr + row, position, live)
        tl.store(current.ptr + row, region, live)
        tl.store(lengths.ptr + row, region + 1, live)
        tl.store(topk_lengths.ptr + row, region, live)
    else:
        batch = _Batch(seq_lens, requests, capacity)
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
    part_bits: tl.int32,
    S: tl.constexpr,
) -> None:
    batch = _Batch(seq_lens, requests, listed)
    rank, ranks = tl.program_id(0), tl.num_programs(0)
    by_request = View(weights.ptr, (weights.strides[0] * S.groups, weights.strides[0], weights.strides[1]))
    _score_share(q, by_request, cache, table, logits, batch, pages, listed, rank, ranks, S)

    # Each row's tail is filled in `2**part_bits` interleaved parts.
    for job in range(rank, requests * S.groups << part_bits, ranks):
        row = tl.cast(job, tl.int32) >> part_bits
        count = _row_keys(batch, row // S.groups, row % S.groups, True, S)
        start = (count // _FILL_COLUMNS + job - (row << part_bits)) * _FILL_COLUMNS
        for first in range(start, width, tl.cast(_FILL_COLUMNS, tl.int32) << part_bits):
            column = tl.arange(0, _FILL_COLUMNS) + first
            tl.store(
                logits.ptr + row * logits.strides[0] + column,
                -float("inf"),
                (column >= count) & (column < width),
            )


@cache
def _plan(
    device: torch.device, groups: int, rows: int, heads: int, width: int, pages: PageLayout, scaled: bool
) -> tuple[Launcher[ScoreSettings], int, int]:
    """The launcher, the blocks of a request's rows, and the most programs to give each block."""
    launch = score_launcher(
        _mqa_logits if scaled else _summary_scores, groups, rows, heads, width, pages, scaled
    )
    blocks = -(-rows // launch.settings.block_rows)
    # One place is left for a program that writes metadata.
    room = launch.settings.resident * multiprocessors(device) - (not scaled)
    return launch, blocks, max(room // blocks, 1)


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
    metadata = active, positions, current, lengths, topk_lengths
    (tokens, _, heads, width), (pages, page_keys, _) = query.shape, mean.shape
    requests, listed = tokens // query_len, min(capacity, block_table.shape[1] * page_keys)
    launch, blocks, most = _plan(
        query.device, row_groups, query_len * row_groups, heads, width, page_layout(mean), False
    )
    describers = -(-tokens * row_groups // _METADATA_ROWS.value)
    launch(
        (describers + blocks * min(requests * -(-capacity // TILE.value), most), 1, 1),
        (query, weights, mean, block_table, slots, seq_lens, scores, *metadata),
        requests,
        pages,
        listed,
        capacity,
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
    launch, blocks, most = _plan(q.device, rows, rows, heads, width, page_layout(kv_fused), True)
    programs = blocks * min(requests * -(-max_seq_len // TILE.value), most)
    part_bits = (programs // (requests * rows or 1) or 1).bit_length() - 1
    listed = min(max_seq_len, block_tables.shape[1] * page_keys)
    tensors = q, weights, kv_fused, block_tables, seq_lens, out
    launch((programs, 1, 1), tensors, requests, pages, listed, max_seq_len, part_bits)
