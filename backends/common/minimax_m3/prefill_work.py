"""Cuts ragged, causal prefill work into equal shares, on the device.

The work is a line of steps: request by request, quad by quad, and for each quad the loading of its keys,
then each tile of query vectors that sees it. A program takes one stretch of that line.
"""

import triton
import triton.language as tl

from ..launch import LANES
from .blocks import BLOCK, QUAD, block_count, load_count

LOAD_STEPS = tl.constexpr(2)
"""Loading a quad takes about as long as scoring this many tiles."""


@triton.jit
def extent(batch: tl.tuple, request: tl.tensor) -> tl.tuple:
    """A request's rows within the window, its end row there, its length at that end, and its blocks."""
    starts, seq_lens, requests, first_row, end_row, width = batch
    live = request < requests
    owned_end = load_count(starts, request + 1, live)
    end = tl.minimum(owned_end, end_row)
    rows = tl.maximum(end - tl.maximum(load_count(starts, request, live), first_row), 0)
    length = load_count(seq_lens, request, live) - (owned_end - end)
    return rows, end, length, tl.where(rows > 0, tl.minimum(block_count(length), width), 0)


@triton.jit
def _steps_before(rows: tl.tensor, length: tl.tensor, quad: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Early quads are seen by all of a request's tiles. After those, each is seen by `FEWER` less."""
    FEWER: tl.constexpr = QUAD * BLOCK * S.heads // S.tile
    tiles, reach = (
        tl.cdiv(rows.to(tl.int64) * S.heads, S.tile),
        tl.cdiv(length.to(tl.int64) * S.heads, S.tile),
    )
    early = tl.minimum((tl.maximum(reach - tiles, -1) + FEWER) // FEWER, quad)
    late = quad - early
    return quad * LOAD_STEPS + early * tiles + late * reach - late * (early + quad - 1) * (FEWER // 2)


@triton.jit
def _steps_of_requests(batch: tl.tuple, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    rows, _, length, blocks = extent(batch, first + tl.arange(0, LANES))
    return _steps_before(rows, length, tl.cdiv(blocks, QUAD), S)


@triton.jit
def find_stretch(batch: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """This program's first request, quad and tile, and its steps. Tiles below 0 stand for the loading."""
    total = tl.zeros((), tl.int64)
    for first in range(0, batch[2], LANES):
        total += tl.sum(_steps_of_requests(batch, first, S))
    share = tl.ceil(total.to(tl.float32) * 1.000001 / tl.num_programs(0)).to(tl.int64)  # Never too few.
    start = share * tl.program_id(0)

    request, passed, before = 0, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    if batch[2] > 1:
        for first in range(0, batch[2], LANES):
            steps = _steps_of_requests(batch, first, S)
            is_before = passed + tl.cumsum(steps) <= start
            request += tl.sum(is_before.to(tl.int32))
            before += tl.sum(tl.where(is_before, steps, 0))
            passed += tl.sum(steps)

    rows, _, length, blocks = extent(batch, request)
    quad, quads = 0, tl.cdiv(blocks, QUAD)
    shift = (quads.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    while shift >= 0:  # A search that settles 5 bits a round.
        shift = tl.maximum(shift - 4, 0)
        probe = quad + (tl.arange(0, LANES) << shift)
        is_before = (probe < quads) & (_steps_before(rows, length, probe, S) <= start - before)
        quad = tl.max(tl.where(is_before, probe, quad))
        shift -= 1
    tile = start - before - _steps_before(rows, length, quad, S) - LOAD_STEPS
    return request, quad, tile.to(tl.int32), tl.minimum(share, total - start)
