"""The computation behind all three Step5 scorers: the sum over heads of `weight * max(0, query · key)`.

A program keeps a block of query rows in shared memory, and streams tiles of keys past them. Each head of
each row is a column of the matrix product.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dispatch.ops import step5

from .. import fp8
from ..launch import Launcher, View
from ..ptx import LINE_BYTES, prefetch
from ..target import has_little_shared_memory
from .key_tiles import TILE, Keys, KeySettings, PageLayout, load_scales, load_tile, page_of

REGION_BITS = tl.constexpr(step5.REGION_TOKENS.bit_length() - 1)
MOST_COLUMNS = 128
_FEWEST_COLUMNS = tl.constexpr(8)
_FP8_WIDTH = tl.constexpr(128)
"""Hopper's FP8 matrix unit has a short accumulator, which only heads of this width may use."""
_THREADS = tl.constexpr(128)


@dataclass(frozen=True)
class ScoreSettings(KeySettings):
    groups: int
    """Row r is token `r // groups` and group `r % groups` of the queries."""
    heads: int
    request_rows: int
    block_rows: int
    stages: int
    resident: int
    """The programs to run on each multiprocessor."""


class Block(NamedTuple):
    """Consecutive rows of one request."""

    queries: Any
    weights: Any
    scores: Any
    first_row: Any
    rows: Any


def score_launcher(
    kernel: triton.JITFunction,
    groups: int,
    rows: int,
    heads: int,
    width: int,
    pages: PageLayout,
    scaled: bool,
) -> Launcher[ScoreSettings]:
    columns = min(max(triton.next_power_of_2(rows) * heads, _FEWEST_COLUMNS.value), MOST_COLUMNS)
    resident, stages = _occupancy(columns, width)
    settings = ScoreSettings(
        *pages,
        run=math.gcd(pages[0], TILE.value),
        width=width,
        scaled=scaled,
        shuffled=width != _FP8_WIDTH.value and not torch.version.hip,
        groups=groups,
        heads=heads,
        request_rows=rows,
        block_rows=columns // heads,
        stages=stages,
        resident=resident,
    )
    registers = min(2**16 // (_THREADS.value * resident) // 8 * 8, 255)
    return Launcher(kernel, settings, num_warps=_THREADS.value // 32, num_stages=1, maxnreg=registers)


def _occupancy(columns: int, width: int) -> tuple[int, int]:
    """Programs on a multiprocessor, and pipeline stages.

    Registers limit the programs. With few columns, one tile in flight for each is quickest on an H100.
    """
    if width == _FP8_WIDTH.value:
        return 5 if columns <= 32 else 4 if columns == 64 else 3, 3
    if columns == _FEWEST_COLUMNS.value:
        return 4, 2
    return (3, 3) if columns <= 32 else (2, 3)


@triton.jit
def score_block(
    block: Block,
    keys: Keys,
    first_key: tl.tensor,
    end_key: tl.tensor,
    row_ends: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Score a span of keys for a block's first `ROWS` rows, and store each row's columns below `row_ends`.

    If the block has fewer rows, the others repeat its last, and so need no mask.
    """
    run = tl.arange(0, TILE // S.run) * S.run
    page = page_of(keys, run + first_key, S)

    # In each 8 columns of the product, a thread holds 2. This order gives it whole rows if there are enough.
    NEAR_HEADS: tl.constexpr = 2 if ROWS >= 4 else 8 // ROWS
    NEAR_ROWS: tl.constexpr = 8 // NEAR_HEADS
    column = tl.arange(0, ROWS * HEADS)
    row = _row(block, column // (NEAR_ROWS * HEADS) * NEAR_ROWS + column % 8 // NEAR_HEADS)
    head = column // 8 % (HEADS // NEAR_HEADS) * NEAR_HEADS + column % NEAR_HEADS
    weights = tl.load(head_address(block.weights, row, head, S))
    queries = tl.load(head_address(block.queries, row, head, S)[:, None] + tl.arange(0, S.width))
    queries = _operand(queries, ROWS * HEADS, S).T

    cells = block.scores.ptr + _row(block, tl.arange(0, ROWS)) * block.scores.strides[0]
    cells, key = tl.broadcast(cells[None, :], tl.arange(0, TILE)[:, None])
    cells, room, key = _thread_order(cells), _thread_order(row_ends - key), _thread_order(key)

    STAGES: tl.constexpr = 2 if has_little_shared_memory() else S.stages
    for first in tl.range(first_key, end_key, TILE, num_stages=STAGES):
        dots = fp8.dot(_operand(load_tile(keys, page, run + first, S), ROWS * HEADS, S), queries)
        terms = tl.maximum(dots, 0.0) * weights
        terms = terms.reshape(TILE, ROWS // NEAR_ROWS, HEADS // NEAR_HEADS, NEAR_ROWS, NEAR_HEADS)
        sums = tl.sum(terms.permute(0, 1, 3, 2, 4).reshape(TILE, ROWS, HEADS), 2)
        if S.scaled:
            sums *= load_scales(keys, page, run + first, S)[:, None]
        tl.store(cells + (key + first), _thread_order(sums), first < room)
        # A tile ahead, so that Triton pipelines the keys; and last, so that no register copy waits for it.
        page = page_of(keys, run + first + TILE, S)


@triton.jit
def prefetch_queries(block: Block, S: tl.constexpr) -> None:
    LINES: tl.constexpr = S.width // LINE_BYTES
    line = tl.arange(0, _THREADS)
    row, head = line // (LINES * S.heads), line // LINES % S.heads
    row, live = row + block.first_row, row < block.rows
    prefetch(head_address(block.queries, row, head, S) + line % LINES * LINE_BYTES, live)
    prefetch(head_address(block.weights, row, head, S), live)


@triton.jit
def head_address(tensor: View, row: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    token, group = row.to(tl.uint32) // S.groups, row.to(tl.uint32) % S.groups
    return tensor.ptr + token * tensor.strides[0] + group * tensor.strides[1] + head * tensor.strides[2]


@triton.jit
def _row(block: Block, index: tl.tensor) -> tl.tensor:
    return tl.minimum(index, block.rows - 1) + block.first_row


@triton.jit
def _operand(vectors: tl.tensor, COLUMNS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.width != _FP8_WIDTH:
        vectors = fp8.convert(vectors, tl.float16)
    if S.shuffled:
        # The order of the dimensions is free. In this one, a thread reads its operand 16 bytes at a time.
        COUNT: tl.constexpr = vectors.shape[0]
        HELD: tl.constexpr = 4 if COLUMNS == _FEWEST_COLUMNS else 2
        split = vectors.reshape(COUNT, S.width // 64, 4, 16 // HELD, HELD)
        vectors = split.permute(0, 1, 3, 2, 4).reshape(COUNT, S.width)
    return vectors


@triton.jit
def _thread_order(cells: tl.tensor) -> tl.tensor:
    """Flatten `[TILE, rows]` so that each thread stores the sums that the product left with it."""
    ROWS: tl.constexpr = cells.shape[1]
    COPIES: tl.constexpr = 4 // ROWS if ROWS < 4 else 1
    held = tl.broadcast_to(cells[:, :, None], (TILE, ROWS, COPIES))
    held = held.reshape(TILE // 16, 2, 8, ROWS * COPIES // 4, 4)
    return held.permute(3, 1, 0, 2, 4).reshape(TILE * ROWS * COPIES)
