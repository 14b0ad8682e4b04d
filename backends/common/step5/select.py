"""The prefill select: bound by the matrix units.

One launch cuts the rows into blocks, each within one request. Then each window of rows that fits the
scratch memory is scored, and goes through the top-k.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from ..numbers import bounded
from ..search import find_request, search_rounds
from .key_tiles import TILE, PageLayout, page_layout, request_keys, tile_count
from .paged_scores import (
    MOST_COLUMNS,
    REGION_BITS,
    Block,
    ScoreSettings,
    head_address,
    score_block,
    score_launcher,
)
from .shares import find_share
from .topk import topk_regions

SCRATCH_BYTES = 240 * 2**20
"""For scores. It leaves room within 256 MiB for the plan, the top-k and the allocator's rounding."""

_FIELDS = tl.constexpr(4)


@dataclass(frozen=True)
class _PlanSettings(KernelSettings):
    groups: int
    rows: int
    row_bits: int


@triton.jit
def _boundary(starts: View, request: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A request's first token. Tokens that none owns go to two more requests, -1 and `requests`."""
    start = tl.load(starts.ptr + request * starts.strides[0], (request >= 0) & (request <= requests), other=0)
    return tl.where(request > requests, tokens, bounded(start, tokens))


@triton.jit
def _plan_blocks(
    starts: View,
    seq_lens: View,
    blocks: View,
    current: View,
    requests: tl.int32,
    rounds: tl.int32,
    tokens: tl.int32,
    width: tl.int32,
    topk: tl.int32,
    S: tl.constexpr,
) -> None:
    """Write each row's own region, and each block's request, first row, end row and regions to score.

    Rows are cut at each multiple of `S.rows` and at each request's start, so a block may be empty.
    """
    follow_previous_kernel(S)
    block = tl.program_id(0)
    request = find_request(starts, requests + 1, rounds, block - 1, S.row_bits, S.groups)
    if block <= _boundary(starts, 0, requests, tokens) * S.groups // S.rows:
        request = -1

    end_token = _boundary(starts, request + 1, requests, tokens)
    cut = (block - request - 1) * S.rows
    first_row = tl.maximum(cut, _boundary(starts, request, requests, tokens) * S.groups)
    end_row = tl.minimum(cut + S.rows, end_token * S.groups)
    row = cut + tl.arange(0, S.rows)
    live, owned = (row >= first_row) & (row < end_row), (request >= 0) & (request < requests)

    length = tl.load(seq_lens.ptr + request * seq_lens.strides[0], owned).to(tl.int64)
    position = tl.where(owned, length - end_token + row // S.groups, 0)
    region = position >> REGION_BITS
    tl.store(current.ptr + row, region, live)

    # A row with no more candidates than places needs no scores.
    candidates = tl.max(tl.where(live, tl.minimum(region, width), 0)).to(tl.int32)
    record = blocks.ptr + block * _FIELDS
    tl.store(record, request)
    tl.store(record + 1, first_row)
    tl.store(record + 2, end_row)
    tl.store(record + 3, tl.where(candidates > topk, candidates, 0))


@triton.jit
def _block_within(window: tl.tuple, block: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A block's request, its first and end row within the window, and the regions that they need."""
    records, first_row, end_row = window
    record = records + block * _FIELDS
    first = tl.maximum(tl.load(record + 1, live), first_row)
    end = tl.minimum(tl.load(record + 2, live), end_row)
    return tl.load(record, live), first, end, tl.where(first < end, tl.load(record + 3, live), 0)


@triton.jit
def _tiles(window: tl.tuple, block: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(live, tile_count(_block_within(window, block, live)[3]), 0)


@triton.jit
def _upper_heads_are_padding(weights: View, first: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Step5 pads four heads to eight, with zero weights. Without those, twice the rows fit in a product."""
    row, head = first + tl.arange(0, 2 * S.block_rows)[:, None], tl.arange(S.heads // 2, S.heads)[None, :]
    upper = tl.load(head_address(weights, row, head, S), row < end, other=0.0)
    return tl.max((upper != 0).to(tl.int32)) == 0


@triton.jit
def _score_window(
    query: AlignedView,
    weights: View,
    mean: View,
    table: View,
    blocks: View,
    scores: View,
    first_block: tl.int32,
    block_count: tl.int32,
    first_row: tl.int32,
    end_row: tl.int32,
    pages: tl.int32,
    listed: tl.int32,
    S: tl.constexpr,
) -> None:
    follow_previous_kernel(S)
    window = blocks.ptr + first_block * _FIELDS, first_row, end_row
    by_row = View(scores.ptr - first_row * scores.strides[0], scores.strides)
    block, tile, remaining = find_share(_tiles, window, block_count, tl.program_id(0), tl.num_programs(0), S)
    while remaining > 0:
        request, first, end, regions = _block_within(window, block, True)
        tiles = tl.minimum(tile_count(regions) - tile, remaining)
        if regions > 0:
            first_key, end_key = tile * TILE, tl.minimum((tile + tiles) * TILE, regions)
            keys = request_keys(mean, pages, table, request, listed, end_key)
            if _upper_heads_are_padding(weights, first, end, S):
                whole = Block(query, weights, by_row, first, end - first)
                score_block(whole, keys, first_key, end_key, regions, 2 * S.block_rows, S.heads // 2, S)
            else:
                for part in range(first, end, S.block_rows):
                    half = Block(query, weights, by_row, part, end - part)
                    score_block(half, keys, first_key, end_key, regions, S.block_rows, S.heads, S)
        block, tile, remaining = block + 1, 0, remaining - tiles


@cache
def _launchers(groups: int, pages: PageLayout) -> tuple[Launcher[_PlanSettings], Launcher[ScoreSettings]]:
    heads = step5.SCORED_HEADS
    score = score_launcher(_score_window, groups, MOST_COLUMNS // heads, heads, step5.CHANNELS, pages, False)
    rows = 2 * score.settings.block_rows
    return Launcher(_plan_blocks, _PlanSettings(groups, rows, rows.bit_length() - 1), num_warps=1), score


def summary_select_prefill(
    query: Tensor,
    weights: Tensor,
    mean: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    capacity: int,
    topk: int,
    *,
    out: Tensor,
) -> None:
    (tokens, groups, _, _), (pages, page_keys, _) = query.shape, mean.shape
    rows, requests, listed = tokens * groups, query_start_loc.shape[0] - 1, block_table.shape[1] * page_keys
    # Regions past the table tie at 0, so only the first `topk` of them can be chosen.
    width = min(capacity, listed + topk)
    plan, score = _launchers(groups, page_layout(mean))
    block_rows, stride = plan.settings.rows, -(-width // TILE.value) * TILE.value
    fitting = max(SCRATCH_BYTES // (4 * stride), 1)
    window = fitting // block_rows * block_rows or fitting

    blocks = query.new_empty((rows // block_rows + requests + 2, _FIELDS.value), dtype=torch.int32)
    current = query.new_empty(rows, dtype=torch.int64)
    scores = query.new_empty_strided((min(window, rows), width), (stride, 1), dtype=torch.float32)
    sizes = requests, search_rounds(requests + 1), tokens, width, topk
    plan((blocks.shape[0], 1, 1), (query_start_loc, seq_lens, blocks, current), *sizes)
    for first in range(0, max(rows, 1), window):  # Once even with no rows, for a warm-up.
        end = min(first + window, rows)
        score(
            (multiprocessors(query.device) * score.settings.resident, 1, 1),
            (query, weights, mean, block_table, blocks, scores),
            *(first // block_rows, end // block_rows - first // block_rows + requests + 2),
            *(first, end, pages, min(listed, width)),
        )
        regions = out[first:end]
        topk_regions(
            scores[: end - first], current[first:end], topk, topk_lengths=None, sort=True, out=regions
        )
