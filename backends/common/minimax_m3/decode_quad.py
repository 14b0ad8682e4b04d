"""Scores four pages against a few queries, with a page for each warp, so that its maximum stays there."""

import triton
import triton.language as tl

from .. import fp8
from ..ptx import schedule_fence
from . import nvfp4
from .blocks import BLOCK, QUAD, WIDTH, operand_order, page_address

STEP = tl.constexpr(16)
"""Tokens of each page in one matrix product: the rows that the matrix unit gives a warp."""


@triton.jit
def _page_of_rows(pages: tl.tuple, slot: tl.tensor) -> tl.tensor:
    cache, ids, count = pages
    page = tl.where(slot < 2, tl.where(slot == 0, ids[0], ids[1]), tl.where(slot == 2, ids[2], ids[3]))
    return page_address(cache, page, count)


@triton.jit
def _best_of_step(keys: tl.tensor, queries: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[4 pages, 8, columns]`: each thread's best products. `visible` counts from the step's first token."""
    dots = fp8.dot(fp8.convert(keys, queries.dtype), queries).reshape(QUAD, STEP, S.columns)
    if S.masks_tail:
        token = tl.arange(0, QUAD)[:, None] * (BLOCK * S.ranks) + tl.arange(0, STEP)
        dots = tl.where(token[:, :, None] < visible, dots, -float("inf"))
    return tl.max(dots.reshape(QUAD, 2, 8, S.columns), 1)


@triton.jit
def _scan_plain(pages: tl.tuple, queries: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """FP8 and bf16 keys go through a ring in shared memory."""
    row = tl.arange(0, QUAD * STEP)
    tokens = _page_of_rows(pages, row // STEP) + (row % STEP).to(tl.int64) * S.token_stride
    best = tl.full((QUAD, 8, S.columns), -float("inf"), tl.float32)
    for first in tl.range(0, BLOCK, STEP, num_stages=S.ahead + 1):
        at = (tokens + tl.cast(first, tl.int64) * S.token_stride)[:, None] + tl.arange(0, WIDTH)
        keys = tl.load(at, eviction_policy="evict_first")
        best = tl.maximum(best, _best_of_step(keys, queries, visible - first, S))
    return best


@triton.jit
def _scan_packed(pages: tl.tuple, queries: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """NVFP4 keys go straight to registers, and are unpacked where the matrix unit wants them."""
    # A load gives a warp 8 rows in turn, and the matrix unit gives it 16.
    row = tl.arange(0, QUAD * STEP)
    at = nvfp4.addresses(_page_of_rows(pages, row // 8 % QUAD), row // 32 * 8 + row % 8)
    loaded: tl.tuple = ()
    for first in tl.static_range(0, S.ahead * STEP, STEP):
        loaded += (nvfp4.load_packed(at, first, "evict_first"),)
    best = tl.full((QUAD, 8, S.columns), -float("inf"), tl.float32)
    for first in tl.static_range(0, BLOCK, STEP):
        if first + S.ahead * STEP < BLOCK:
            loaded += (nvfp4.load_packed(at, first + S.ahead * STEP, "evict_first"),)
        schedule_fence()
        keys = operand_order(nvfp4.unpack(loaded[first // STEP]))
        keys = keys.reshape(2, QUAD, 8, WIDTH).permute(1, 0, 2, 3).reshape(QUAD * STEP, WIDTH)
        best = tl.maximum(best, _best_of_step(keys, queries, visible - first, S))
    return best


@triton.jit
def score_quad(pages: tl.tuple, queries: tl.tensor, visible: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[4 pages, columns]`: each page's largest product with each query, among the `visible` tokens.

    `pages` holds the cache, the four page ids, and the cache's page count.
    """
    best = _scan_packed(pages, queries, visible, S) if S.packed else _scan_plain(pages, queries, visible, S)
    return tl.max(best, 1)
