"""The computation behind all three Step5 scorers: the sum over heads of `weight * max(0, query · key)`.

A program keeps a block of query rows in shared memory, and streams paged keys past them a tile at a time.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import VECTOR_BYTES, KernelSettings, View
from ..ptx import prefetch

TUNE = {}
_SCALE_BYTES = tl.constexpr(step5.SCALE_BYTES)
_LINE_BYTES = tl.constexpr(128)


@dataclass(frozen=True)
class ScoreSettings(KernelSettings):
    groups: int
    """Row r is token `r // groups` and group `r % groups` of the queries."""
    rows: int
    """The rows of a block."""
    heads: int
    width: int
    page_keys: int
    scaled: bool
    """A page's keys are followed by their fp32 scales."""
    page_stride: int
    alignment: int
    """Of every page, in bytes."""
    run: int
    """Keys that always share a page."""
    tile: int
    """The keys of one matrix product."""
    stages: int
    early: int
    pair: int
    direct: int
    evict: str


class Keys(NamedTuple):
    """The keys of one request. Those from `listed` on, and those of a page that does not exist, are zero."""

    cache: Any
    pages: Any
    entries: Any
    """The request's row of the block table."""
    listed: Any


def page_layout(cache: Tensor) -> tuple[int, int, int]:
    """The keys of a page, the stride of the pages, and their alignment."""
    stride = cache.stride()[0]
    return cache.shape[1], stride, math.gcd(cache.data_ptr(), stride, VECTOR_BYTES)


def score_settings(
    groups: int, rows: int, heads: int, width: int, layout: tuple[int, int, int], scaled: bool
) -> ScoreSettings:
    page_keys, page_stride, alignment = layout
    tile = TUNE.get("tile", 64)
    return ScoreSettings(
        groups=groups,
        rows=min(max(triton.next_power_of_2(rows), TUNE.get("columns", 8) // heads), TUNE.get("most", 128) // heads),
        heads=heads,
        width=width,
        page_keys=page_keys,
        scaled=scaled,
        page_stride=page_stride,
        alignment=alignment,
        run=math.gcd(page_keys, tile),
        tile=tile,
        stages=TUNE.get("stages", 3),
        pair=TUNE.get("pair", 2),
        direct=TUNE.get("direct", 1),
        early=TUNE.get("early", 0),
        evict=TUNE.get("evict", ""),
    )


@triton.jit
def request_keys(cache: View, pages: tl.tensor, table: View, request: tl.tensor, listed: tl.tensor) -> Keys:
    return Keys(cache.ptr.to(tl.pointer_type(tl.float8e4nv)), pages, View(table.ptr + request * table.strides[0], table.strides[1:]), listed)


@triton.jit
def score_block(
    queries: View,
    weights: View,
    keys: Keys,
    scores: View,
    first_row: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    row_ends: tl.tensor,
    live_rows: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Score a span of keys for a block of rows, and store the columns below each row's entry of `row_ends`."""
    RUNS: tl.constexpr = S.tile // S.run
    run = tl.arange(0, RUNS) * S.run
    listed = tl.minimum(keys.listed, end_key)
    upcoming = _page_of(keys, run + first_key, listed, "", S)

    # Columns are ordered so that most of a row's heads meet in one thread of the product.
    NEAR: tl.constexpr = 2 if ROWS >= 4 else 8 // ROWS
    QUAD: tl.constexpr = 8 // NEAR
    column = tl.arange(0, ROWS * HEADS)
    row = first_row + tl.minimum(column // (QUAD * HEADS) * QUAD + column % 8 // NEAR, live_rows - 1)
    head = column // 8 % (HEADS // NEAR) * NEAR + column % NEAR
    weight = tl.load(head_address(weights, row, head, S))
    operand = tl.load(head_address(queries, row, head, S)[:, None] + tl.arange(0, S.width))
    # Hopper's FP8 matrix unit has a short accumulator, which only the narrow heads may use.
    operand = _operand(operand, ROWS * HEADS, S).T
    # Spare rows repeat the last one, so they need no mask.
    cells = scores.ptr + (first_row + tl.minimum(tl.arange(0, ROWS), live_rows - 1)) * scores.strides[0]
    cells, key = tl.broadcast(cells[None, :], tl.arange(0, S.tile)[:, None])
    cells, room = _thread_order(cells + key, S), _thread_order(row_ends - key, S)

    for first in tl.range(first_key, end_key, S.tile, num_stages=S.stages):
        page, upcoming = upcoming, _page_of(keys, run + first + S.tile, listed, "", S)
        start, place, exists = _locate(keys, page, run + first, S)
        tile = _load_tile(start + place * S.width, exists, S)
        dots = tl.dot(_operand(tile, ROWS * HEADS, S), operand)
        terms = (tl.maximum(dots, 0.0) * weight).reshape(S.tile, ROWS // QUAD, HEADS // NEAR, QUAD, NEAR)
        sums = tl.sum(tl.sum(terms, 2), 3).reshape(S.tile, ROWS)
        if S.scaled:
            at = _spread(start + S.page_keys * S.width + place * _SCALE_BYTES, 1, S.run)
            at += tl.arange(0, S.tile) % S.run * _SCALE_BYTES
            sums *= _load_scales(at, _spread(exists, 1, S.run), S)[:, None]
        tl.store(cells + first, _thread_order(sums, S), first < room)


@triton.jit
def _thread_order(cells: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Flatten `[keys, rows]` so that each thread stores the sums that the product left with it."""
    KEYS: tl.constexpr = cells.shape[0]
    ROWS: tl.constexpr = cells.shape[1]
    if S.direct and ROWS >= 4:
        cells = cells.reshape(KEYS // 16, 2, 8, ROWS // 4, 4).permute(3, 1, 0, 2, 4).reshape(KEYS * ROWS)
    return cells


@triton.jit
def _load_tile(runs: tl.tensor, exists: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[keys, width]`, from the address of each run."""
    RUNS: tl.constexpr = S.tile // S.run
    if S.width == 128:
        at = _spread(runs, 1, S.run) + tl.arange(0, S.tile) % S.run * S.width
        return _load_pieces(at, _spread(exists, 1, S.run), S.width, S)
    else:
        # Shared memory gets the order of the load. Runs alternate, so that a thread needs few pages, and
        # the 64-byte pieces of two keys alternate, so that reading them back meets no bank conflict.
        PAIR: tl.constexpr = S.pair if S.run > 1 else 1
        PAIRS: tl.constexpr = S.run // PAIR
        piece = tl.arange(0, S.tile * 4)
        within = piece // (RUNS * 4 * PAIR) * PAIR + piece % PAIR
        at = _spread(runs, PAIRS, 4 * PAIR) + within * S.width + piece // PAIR % 4 * 64
        pieces = _load_pieces(at, _spread(exists, PAIRS, 4 * PAIR), 64, S)
        return pieces.reshape(PAIRS, RUNS, 4, PAIR, 64).permute(1, 0, 3, 2, 4).reshape(S.tile, S.width)


@triton.jit
def _load_pieces(starts: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    at = tl.multiple_of(starts[:, None] + tl.arange(0, BYTES), (S.alignment, S.alignment))
    return tl.load(at, mask[:, None], other=0.0, eviction_policy=S.evict)


@triton.jit
def _operand(vectors: tl.tensor, COLUMNS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = vectors.shape[0]
    HELD: tl.constexpr = 4 if COLUMNS == 8 else 2
    if S.width == 128:
        return vectors
    else:
        split = vectors.to(tl.float16).reshape(COUNT, S.width // 64, 4, 16 // HELD, HELD)
        return split.permute(0, 1, 3, 2, 4).reshape(COUNT, S.width)


@triton.jit
def _spread(vector: tl.tensor, TIMES: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """The vector `TIMES` over, with each entry `EACH` times in a row."""
    COUNT: tl.constexpr = vector.shape[0]
    return tl.broadcast_to(vector[None, :, None], (TIMES, COUNT, EACH)).reshape(TIMES * COUNT * EACH)


@triton.jit
def _locate(keys: Keys, page: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The address of a key's page, the key's place in it, and whether the page exists."""
    page = page.to(tl.uint32 if page.dtype == tl.int32 else tl.uint64)
    start = keys.cache + page.to(tl.uint32).to(tl.int64) * S.page_stride
    return start, (key.to(tl.uint32) % S.page_keys).to(tl.int32), page < keys.pages.to(tl.uint32)


@triton.jit
def head_address(tensor: View, row: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    token, group = row.to(tl.uint32) // S.groups, row.to(tl.uint32) % S.groups
    return tensor.ptr + token * tensor.strides[0] + group * tensor.strides[1] + head * tensor.strides[2]


@triton.jit
def prefetch_block(
    queries: View,
    weights: View,
    keys: Keys,
    first_row: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    live_rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Ask L2 for what `score_block` loads first. It leaves nothing in L1, so it may come before the wait."""
    LINES: tl.constexpr = S.width // _LINE_BYTES
    line = tl.arange(0, 128)
    row, head = first_row + line // (LINES * S.heads), line // LINES % S.heads
    live = row < first_row + live_rows
    prefetch(head_address(queries, row, head, S) + line % LINES * _LINE_BYTES, live)
    prefetch(head_address(weights, row, head, S), live)

    line = tl.arange(0, S.early * S.tile * LINES)
    key = first_key + line // LINES
    page = _page_of(keys, key, tl.minimum(keys.listed, end_key), ".cg", S)
    start, place, exists = _locate(keys, page, key, S)
    prefetch(start + place * S.width + line % LINES * _LINE_BYTES, exists)
    prefetch(start + place * S.width + (S.width - 1), exists & (S.scaled & (line % LINES == 0) & (place == S.page_keys - 1)))
    if S.scaled:
        prefetch(start + S.page_keys * S.width + place * _SCALE_BYTES, exists & (line % (8 * LINES) == 0))


@triton.jit
def _page_of(keys: Keys, key: tl.tensor, listed: tl.tensor, CACHE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    entry = keys.entries.ptr + key.to(tl.uint32) // S.page_keys * keys.entries.strides[0]
    return tl.load(entry, key < listed, other=-1, cache_modifier=CACHE)


@triton.jit
def _load_scales(at: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.alignment >= _SCALE_BYTES:
        return tl.load(at.to(tl.pointer_type(tl.float32)), mask, other=0.0)
    else:
        byte = tl.arange(0, _SCALE_BYTES)
        parts = tl.load(at.to(tl.pointer_type(tl.uint8))[:, None] + byte, mask[:, None], other=0).to(tl.int32) << 8 * byte
        return tl.sum(parts, 1).to(tl.float32, bitcast=True)
