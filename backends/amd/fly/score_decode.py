"""Decode scores on the NVFP4 cache: a scan that is bound by memory.

A wave streams a run of one request's blocks, a page at a time, with the next page in flight. The key table
and the queries of the request's group wait in LDS.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.expr import rocdl
from flydsl.expr.typing import T
from torch import Tensor

from dispatch.distributed import Shard, with_scorer
from dispatch.ops import minimax_m3
from dispatch.ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, NVFP4_PAGE_BYTES

from ..card import card
from . import nvfp4
from .blocks import block_count
from .decode_plan import (
    COLUMNS,
    MEMBERS,
    Call,
    Column,
    Group,
    block_at,
    find_column,
    find_group,
    is_scored,
    plan_reads,
    write_fixed_scores,
)
from .integers import least, quotient
from .launch import Launcher, warming_up
from .memory import address_of, buffer, load_words, shared_words, store
from .nvfp4 import PAGE_TILES, TILE
from .wave import LANES, ballot, gathered, lowest_bit, my_lane, of_lane

_WAVES = 4
_WORKGROUPS_PER_UNIT = 8
"""A few times what a compute unit holds at once, so that long requests do not leave the others idle."""
_HALF_OPERAND = LANES * 16
"""LDS holds the first 16 bytes of each lane's query operand, then the others, so reads have no conflicts."""


class Shared(NamedTuple):
    key_table: fx.Pointer
    queries: fx.Pointer


def _wave() -> fx.Int32:
    return of_lane(fx.thread_idx.x >> 6, 0)


def _fill_shared(call: Call, column: Column) -> Shared:
    """Each thread makes a row of the key table, and a quarter of its column's query operand."""
    allocator, row_bytes = fx.SharedAllocator(), 4 * nvfp4.table_row_words(call.arch)
    sizes = nvfp4.TABLE_ROWS * row_bytes, COLUMNS * KEY_WIDTH
    shared = Shared(*(allocator.allocate(size, 16).peek().ptr for size in sizes))
    quarter = column.query + fx.Int64(_wave() * 32)
    halves = [load_words(quarter + 16 * half) for half in range(2)]
    nvfp4.fill_table_row(shared.key_table, fx.thread_idx.x, call.arch)
    for half, words in enumerate(halves):
        operand = nvfp4.query_operand([words[word] for word in range(4)], call.arch)
        place = _query_words(shared, my_lane() >> 4, half, _wave() * TILE + (my_lane() & TILE - 1))
        place.store(fx.Vector.from_elements(operand, fx.Int32))
    fx.gpu.barrier()
    return shared


def _query_words(shared: Shared, tile: fx.Int32, half: int, lane: fx.Int32) -> fx.Pointer:
    return shared_words(shared.queries, (tile * 2 + half) * _HALF_OPERAND + lane * 16, 4)


def _next_page(call: Call, reads: fx.Int64, page: fx.Int32) -> Any:
    """An empty range if no read is left, so that loading ahead needs no branch."""
    address = address_of(call.cache, of_lane(page, lowest_bit(reads) & LANES - 1))
    return buffer(address, (reads != 0).select(NVFP4_PAGE_BYTES, 0))


def _masked(dots: list[fx.Float32], visible: fx.Int32) -> list[fx.Float32]:
    """`visible` counts from the start of the page."""
    limit = visible - (my_lane() >> 4) * 4
    seen = (limit >> 4) * 4 + least(limit & TILE - 1, 4)  # A lane has four tokens of each tile.
    return [(place < seen).select(dot, -math.inf) for place, dot in enumerate(dots)]


def _largest(dots: list[fx.Float32]) -> fx.Float32:
    """Over a lane's own tokens, then over the four lanes that have the same column."""
    best = reduce(fx.arith.maxnumf, dots)
    for distance in TILE, 2 * TILE:
        best = fx.arith.maxnumf(best, gathered(best, my_lane() ^ distance))
    return best


@flyc.jit
def _score_page(
    call: Call, shared: Shared, column: Column, keys: list[nvfp4.Words], slot: fx.Int32, sharers: fx.Int32
) -> None:
    """Only the tiles of columns that want this page are multiplied."""
    block = block_at(call, slot)
    wanted = (sharers >> column.member & 1 != 0) & is_scored(call, block, block_count(column.visible))
    visible = column.visible - block * BLOCK_TOKENS
    is_last = ballot(wanted & (visible < BLOCK_TOKENS)) != 0
    columns, best = ballot(wanted), fx.Float32(-math.inf)
    more = fx.Boolean(True)  # If the loop could be skipped, the compiler would decode after the refill.
    while more:
        tile = lowest_bit(columns) >> 4 & 3
        halves = [
            fx.Vector(_query_words(shared, tile, half, my_lane()).load(T.vec(4, T.i32))) for half in (0, 1)
        ]
        queries = [half[place] for half in halves for place in (0, 1, 2, 3)]
        dots = [dot for operand in keys for dot in nvfp4.dots(operand, queries, call.arch)]
        if is_last:
            dots = _masked(dots, gathered(visible, tile * TILE + (my_lane() & TILE - 1)))
        best = (my_lane() >> 4 == tile).select(_largest(dots), best)
        columns = columns & ~(fx.Int64(0xFFFF) << fx.Int64(tile * TILE))
        more = columns != 0
    if wanted:
        store(column.scores + fx.Int64(slot) * 4, nvfp4.true_size(best, call.arch))


@flyc.jit
def _score_blocks(
    call: Call, shared: Shared, group: Group, column: Column, first: fx.Int32, end: fx.Int32
) -> None:
    """Those of up to 64 slots."""
    slot = first + my_lane()
    reads, page, sharers = plan_reads(call, group, slot, slot < end)
    upcoming = _next_page(call, reads, page)
    packed = [nvfp4.load_tile(upcoming, tile, my_lane()) for tile in fx.range_constexpr(PAGE_TILES)]
    write_fixed_scores(call, group, column, slot, slot < end)
    while reads != 0:
        lane, reads = lowest_bit(reads), reads & reads - 1
        keys, packed = _decode_and_refill(call, shared, packed, _next_page(call, reads, page))
        _score_page(call, shared, column, keys, first + lane, of_lane(sharers, lane))


def _decode_and_refill(
    call: Call, shared: Shared, packed: list[nvfp4.PackedTile], upcoming: Any
) -> tuple[list[nvfp4.Words], list[nvfp4.PackedTile]]:
    """As each tile is decoded, its registers take the same tile of the next page.

    The table is read a tile ahead. The barrier only keeps the compiler to this order.
    """
    keys, refilled = [], []
    rows = [nvfp4.table_rows(shared.key_table, packed[0], call.arch)]
    for tile in range(PAGE_TILES):
        rows += [
            nvfp4.table_rows(shared.key_table, later, call.arch) for later in packed[tile + 1 : tile + 2]
        ]
        rocdl.sched_barrier(0)
        keys.append(nvfp4.key_operand(rows[tile], packed[tile], call.arch))
        refilled.append(nvfp4.load_tile(upcoming, tile, my_lane()))
    return keys, refilled


@flyc.jit
def _score_run(call: Call) -> None:
    group = find_group(call)
    column = find_column(call, group)
    slots = quotient(of_lane(group.blocks, group.me) + call.ranks - 1 - call.rank, call.ranks)
    run = quotient(slots + call.runs - 1, call.runs)
    if fx.block_idx.y * _WAVES * run < slots:
        shared = _fill_shared(call, column)
        start = (fx.block_idx.y * _WAVES + _wave()) * run
        end = least(start + run, slots)
        for first in range(start, end, LANES):
            _score_blocks(call, shared, group, column, fx.Int32(first), end)


def _score_decode(*arguments: Any) -> None:
    call = Call(*arguments)
    _score_run(call._replace(rank=fx.Int32(0), ranks=fx.Int32(1)) if call.owners is None else call)


_launch = Launcher(_score_decode, _WAVES * LANES)


def declines(q_idx: Tensor, index_cache: Tensor, *_: object) -> str | None:
    if index_cache.dtype is not torch.uint8 or q_idx.dtype is not torch.float8_e4m3fn:
        return "the FlyDSL scorer takes FP8 queries and an NVFP4 cache"
    return None


def index_score_decode(
    q_idx: Tensor,
    index_cache: Tensor,
    score: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    query_len: int,
    max_seq_len: int,
    *,
    rank: int = 0,
    ranks: int = 1,
    owners: Tensor | None = None,
) -> None:
    (tokens, heads, _), pages, width = q_idx.shape, index_cache.shape[0], minimax_m3.block_count(max_seq_len)
    requests, vectors = tokens // query_len, heads * query_len
    members = min(max(COLUMNS // max(vectors, 1), 1), MEMBERS)
    budget = card(q_idx.get_device()).compute_units * _WORKGROUPS_PER_UNIT
    workgroups = min(-(-width // (ranks * _WAVES)), -(-budget // max(requests, 1))) if pages else 0
    _launch(
        (requests, workgroups, -(-vectors // COLUMNS)),
        (q_idx, index_cache, score, block_table, seq_lens, owners),
        *(requests, heads, query_len, members, workgroups * _WAVES, pages, width, init_blocks, local_blocks),
        *(rank, ranks),
    )


def _score_shard(shard: Shard, index_cache: Tensor, *rest: Any) -> None:
    queries, rank, ranks, scores, owners = shard
    index_score_decode(queries, index_cache, scores[0], *rest, rank=rank, ranks=ranks, owners=owners)


index_score_push_cp = with_scorer(_score_shard, warming_up)
