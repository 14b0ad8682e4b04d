"""Decode scores: a scan of the cache, bound by memory.

The unit of work is a quad of blocks. A program keeps the queries of a whole group of requests. When several
of them have the same quad, the first scores it for all, and the others skip it.

With context parallelism, a rank takes every `ranks`-th block, and stores each head's scores at its owner.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dispatch.distributed import Shard, with_scorer
from dispatch.ops import minimax_m3

from ..launch import (
    LANES,
    PAST_L1,
    THROUGH_L1,
    AlignedView,
    KernelSettings,
    Launcher,
    View,
    follow_previous_kernel,
    multiprocessors,
    only_visiting,
)
from ..ptx import LINE_BYTES, prefetch
from .blocks import (
    BLOCK,
    QUAD,
    WIDTH,
    block_count,
    load_count,
    operand_order,
    page_address,
    prefetch_metadata,
    store_scores,
)
from .decode_quad import score_quad

LARGEST_GROUP = 8
_FEW_REQUESTS = tl.constexpr(16)
_FIRST_PROGRAMS = tl.constexpr(528)
"""Those that an H100 starts at once."""
_PREFETCHED_LINES = tl.constexpr(16)
"""Of each page. More were no quicker on an H100."""


@dataclass(frozen=True)
class Settings(KernelSettings):
    heads: int
    query_len: int
    ranks: int
    columns: int
    """Query vectors that a program keeps."""
    group: int
    """Requests that share those columns."""
    packed: bool
    fp8_dot: bool
    token_stride: int
    masks_tail: bool
    """A row's last block is usually forced, and then its stale tokens need no mask."""
    ahead: int
    """Steps whose keys are on their way from memory."""


@triton.jit
def _own_blocks(
    batch: tl.tuple, request: tl.tensor, live: tl.tensor, S: tl.constexpr, CACHE: tl.constexpr = THROUGH_L1
) -> tl.tensor:
    seq_lens, _, width, rank = batch
    blocks = tl.minimum(block_count(load_count(seq_lens, request, live, CACHE)), width)
    return (blocks + S.ranks - 1 - rank) // S.ranks


@triton.jit
def _prefetch_pages(
    cache: View, pages: tl.tensor, table: View, batch: tl.tuple, columns: tl.tensor, S: tl.constexpr
) -> None:
    """A small batch's first pages, a warp to each. The previous kernel may yet change them, at no harm."""
    program, requests, thread = tl.program_id(0), batch[1], tl.arange(0, QUAD * LANES)
    if (requests <= _FEW_REQUESTS) & (program < _FIRST_PROGRAMS):
        request, block, line = (
            program % requests,
            program // requests * QUAD + thread // LANES,
            thread % LANES,
        )
        entry = table.ptr + request * table.strides[0] + block * table.strides[1]
        page = page_address(cache, tl.load(entry, block < columns, other=0, cache_modifier=PAST_L1), pages)
        live = block < _own_blocks(batch, request, True, S, PAST_L1)
        prefetch(page.to(tl.pointer_type(tl.uint8)) + line * LINE_BYTES, live & (line < _PREFETCHED_LINES))


@triton.jit
def _group_quads(batch: tl.tuple, first_group: tl.tensor, S: tl.constexpr) -> tl.tensor:
    quads = tl.zeros((LANES,), tl.int32)
    for member in tl.static_range(S.group):
        request = (first_group + tl.arange(0, LANES)) * S.group + member
        quads += (_own_blocks(batch, request, request < batch[1], S) + QUAD - 1) >> 2
    return quads


@triton.jit
def _find_share(batch: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """This program's group, its place among the group's programs, and their number.

    Each group gets one program, and the spare ones are shared out by live quads.
    """
    program, groups = tl.program_id(0), tl.cdiv(batch[1], S.group)
    mine, first, end = 0, 0, tl.num_programs(0)
    if groups > 1:
        spare = tl.num_programs(0) - groups
        total = 0.0
        for start in range(0, groups, LANES):
            total += tl.sum(_group_quads(batch, start, S))
        per_quad = spare / tl.maximum(total, 1.0)
        before = 0.0
        for start in range(0, groups, LANES):
            group, quads = start + tl.arange(0, LANES), _group_quads(batch, start, S)
            extra = ((before + tl.cumsum(quads)) * per_quad + 0.01).to(tl.int32)
            ends = tl.where(group < groups - 1, group + 1 + tl.minimum(extra, spare), tl.num_programs(0))
            mine += tl.sum((ends <= program).to(tl.int32))
            first = tl.maximum(first, tl.max(tl.where(ends <= program, ends, 0)))
            end = tl.minimum(end, tl.min(tl.where(ends > program, ends, end)))
            before += tl.sum(quads)
    return mine, program - first, end - first


@triton.jit
def _load_queries(q: View, row: tl.tensor, head: tl.tensor, live: tl.tensor, S: tl.constexpr) -> tl.tensor:
    vectors = q.ptr + row * q.strides[0] + head * q.strides[1]
    queries = tl.load(vectors[:, None] + tl.arange(0, WIDTH), live[:, None], other=0.0)
    if S.packed:
        queries = operand_order(queries)
    return queries.to(tl.float8e4nv if S.fp8_dot else tl.bfloat16).T


@triton.jit
def _score_rows(
    score: View, owners: View, row: tl.tensor, head: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    OWN_HEADS: tl.constexpr = S.heads // S.ranks
    rows = score.ptr + head % OWN_HEADS * score.strides[0] + row * score.strides[1]
    if owners is not None:
        rows += tl.load(owners.ptr + head // OWN_HEADS, live)
    return rows


@triton.jit
def _score_decode(
    q: AlignedView,
    cache: AlignedView,
    score: View,
    table: View,
    seq_lens: View,
    owners: View,
    requests: tl.int32,
    pages: tl.int32,
    width: tl.int32,
    init_blocks: tl.int32,
    local_blocks: tl.int32,
    given_rank: tl.int32,
    S: tl.constexpr,
) -> None:
    rank = given_rank if S.ranks > 1 else 0
    batch, own_width = (seq_lens, requests, width, rank), tl.cdiv(width - rank, S.ranks)
    prefetch_metadata(table, seq_lens, requests, own_width)
    _prefetch_pages(cache, pages, table, batch, own_width, S)
    follow_previous_kernel(S)
    group, place, programs = _find_share(batch, S)

    # Each column is one head of one token of one member of the group.
    VECTORS: tl.constexpr = S.heads * S.query_len
    column = tl.arange(0, S.columns)
    member, vector = column // VECTORS, tl.program_id(1) * S.columns + column % VECTORS
    request, token, head = group * S.group + member, vector // S.heads, vector % S.heads
    live = (member < S.group) & (request < requests) & (vector < VECTORS)
    visible = load_count(seq_lens, request, live) - (S.query_len - 1 - token)
    blocks = _own_blocks(batch, request, live, S)
    queries = _load_queries(q, request * S.query_len + token, head, live, S)
    rows = _score_rows(score, owners, request * S.query_len + token, head, live, S)

    quads = tl.where(column % VECTORS == 0, tl.cdiv(blocks, QUAD), 0)
    ends = tl.cumsum(quads)
    for unit in range(place, tl.sum(quads), programs):
        # Find the unit's pages, and the members that have the same ones.
        holder = tl.min(tl.where(ends > unit, member, S.group))
        first = (unit - tl.max(tl.where(ends <= unit, ends, 0))) * QUAD
        live_pages = tl.minimum(tl.max(tl.where(member == holder, blocks, 0)) - first, QUAD)
        entries = table.ptr + (group * S.group + holder) * table.strides[0] + first * table.strides[1]
        as_long = tl.minimum(blocks - first, QUAD) == live_pages
        shares = as_long
        ids: tl.tuple = ()
        for slot in tl.static_range(QUAD):
            entry = entries + tl.minimum(slot, live_pages - 1) * table.strides[1]
            ids += (tl.load(entry),)
            if S.group > 1:
                shares &= tl.load(entry + (member - holder) * table.strides[0], as_long) == ids[slot]

        if tl.min(tl.where(shares, member, S.group)) == holder:
            unseen = (first * S.ranks + rank) * BLOCK
            best = score_quad((cache, ids, pages), queries, visible - unseen, S)
            own = first + tl.arange(0, QUAD)[:, None]
            block, seen, stored = own * S.ranks + rank, block_count(visible), shares & (own < blocks)
            store_scores(rows + own, best, stored, block, seen, init_blocks, local_blocks)


class _Plan(NamedTuple):
    launch: Launcher[Settings]
    group: int
    column_tiles: int
    programs: int
    """For a batch that has work for so many."""


@cache
def _plan(
    device: torch.device,
    query_dtype: torch.dtype,
    cache_dtype: torch.dtype,
    token_stride: int,
    heads: int,
    query_len: int,
    ranks: int,
    masks_tail: bool,
) -> _Plan:
    vectors, packed = heads * query_len, cache_dtype == torch.uint8
    fp8_dot = torch.bfloat16 not in (query_dtype, cache_dtype)
    # Spare columns let more requests share a page, but each costs a maximum for every key.
    columns = 16 if vectors <= 2 else 32 if vectors <= 32 else 64
    settings = Settings(
        heads=heads,
        query_len=query_len,
        ranks=ranks,
        columns=columns,
        group=min(max(columns // max(vectors, 1), 1), LARGEST_GROUP),
        packed=packed,
        fp8_dot=fp8_dot,
        token_stride=token_stride,
        masks_tail=masks_tail,
        ahead=4 if packed else 3 if fp8_dot else 2,
    )
    # Within 128 registers, a multiprocessor holds 4 programs. For NVFP4 one such wave is quickest on an
    # H100. Elsewhere, three waves even out the finish, and fit any number that a multiprocessor holds.
    lean = fp8_dot and columns <= 32
    launch = Launcher(_score_decode, settings, num_warps=4, num_stages=1, maxnreg=128 if lean else None)
    programs = multiprocessors(device) * (4 if lean and packed else 12)
    return _Plan(launch, settings.group, -(-vectors // columns), programs)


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
    tokens, heads, _ = q_idx.shape
    requests, width, pages = tokens // query_len, minimax_m3.block_count(max_seq_len), index_cache.shape[0]
    formats = q_idx.dtype, index_cache.dtype, index_cache.stride()[1]
    launch, group, column_tiles, wanted = _plan(
        q_idx.device, *formats, heads, query_len, ranks, not local_blocks
    )
    quads = requests * -(-width // (4 * ranks)) if pages else 0
    grid = min(quads, max(wanted, 2 * -(-requests // group))), column_tiles, 1
    tensors = q_idx, index_cache, score, block_table, seq_lens, owners
    launch(grid, tensors, requests, pages, width, init_blocks, local_blocks, rank)


def score_shard(shard: Shard, index_cache: Tensor, block_table: Tensor, *rest: Any) -> None:
    queries, rank, ranks, scores, owners = shard
    own_table = block_table[:, rank::ranks]
    index_score_decode(
        queries, index_cache, scores[0], own_table, *rest, rank=rank, ranks=ranks, owners=owners
    )


index_score_push_cp = with_scorer(score_shard, only_visiting)
