"""Decode scores: a scan of the cache, bound by memory.

The unit of work is a quad of blocks, with a page for each warp, so that a page's maximum stays in its
warp. A program keeps the queries of a whole group of requests. When several of them have the same quad,
the first scores it for all, and the others skip it.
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
from ..ptx import compute_now, prefetch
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
    query_len: int
    columns: int
    """Query vectors that a program keeps."""
    group: int
    """Requests that share those columns."""
    packed: bool
    fp8_dot: bool
    token_stride: int
    masks_tail: bool
    """A row's last block is usually forced, and then its stale tokens need no mask."""
    step: int
    """Tokens of each page in one matrix product."""
    ahead: int
    prefetch: int
    direct: bool
    evict: str
    early: bool
    pin: bool
    loop: int


@triton.jit
def _quads(seq_lens: View, request: tl.tensor, live: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.minimum(block_count(load_count(seq_lens, request, live)), width), QUAD)


@triton.jit
def _group_quads(
    seq_lens: View, group: tl.tensor, requests: tl.tensor, width: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    quads = tl.zeros_like(group)
    for member in tl.static_range(S.group):
        request = group * S.group + member
        quads += _quads(seq_lens, request, request < requests, width)
    return quads


@triton.jit
def _find_share(seq_lens: View, requests: tl.tensor, width: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """This program's group, its rank among the group's programs, and their number.

    Each group gets one program, and the spare ones are shared out by live quads.
    """
    program, groups = tl.program_id(0), tl.cdiv(requests, S.group)
    mine, first, end = 0, 0, tl.num_programs(0)
    if groups > 1:
        spare = tl.num_programs(0) - groups
        total = 0.0
        for start in range(0, groups, LANES):
            total += tl.sum(_group_quads(seq_lens, start + tl.arange(0, LANES), requests, width, S))
        per_quad = spare / tl.maximum(total, 1.0)
        before = 0.0
        for start in range(0, groups, LANES):
            group = start + tl.arange(0, LANES)
            quads = _group_quads(seq_lens, group, requests, width, S)
            extra = ((before + tl.cumsum(quads)) * per_quad + 0.01).to(tl.int32)
            ends = tl.where(group < groups - 1, group + 1 + tl.minimum(extra, spare), tl.num_programs(0))
            mine += tl.sum((ends <= program).to(tl.int32))
            first = tl.maximum(first, tl.max(tl.where(ends <= program, ends, 0)))
            end = tl.minimum(end, tl.min(tl.where(ends > program, ends, end)))
            before += tl.sum(quads)
    return mine, program - first, end - first


@triton.jit
def _addresses(page: tl.tensor, token: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.packed:
        return nvfp4.addresses(page, token)
    elif S.direct:
        return ((page + token * S.token_stride).to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 16),)
    else:
        return ((page + token.to(tl.int64) * S.token_stride)[:, None] + tl.arange(0, WIDTH),)


@triton.jit
def _load_keys(at: tl.tuple, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.packed:
        return nvfp4.load_packed(at, first, S.evict)
    elif S.direct:
        words = at[0] + first * (S.token_stride // 4)
        return tl.load(words, eviction_policy=S.evict), tl.load(words + 16, eviction_policy=S.evict)
    else:
        return (tl.load(at[0] + tl.cast(first, tl.int64) * S.token_stride, eviction_policy=S.evict),)


@triton.jit
def _score_step(
    loaded: tl.tuple, queries: tl.tensor, first_token: tl.tensor, visible: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """`[4 pages, 8, columns]`: the best products so far of the 8 token rows that a warp's threads hold."""
    TILES: tl.constexpr = S.step // 16
    if S.packed or S.direct:
        if S.packed:
            keys = operand_order(nvfp4.unpack(loaded))
        else:
            words = tl.join(loaded[0], loaded[1]).reshape(QUAD * S.step, 4, 4, 2).permute(0, 1, 3, 2)
            keys = operand_order(nvfp4.words_to_fp8(words).reshape(QUAD * S.step, WIDTH))
        keys = keys.reshape(TILES, 2, QUAD, 8, WIDTH).permute(0, 2, 1, 3, 4).reshape(QUAD * S.step, WIDTH)
    else:
        keys = loaded[0]
    dots = tl.dot(keys.to(queries.dtype), queries).reshape(TILES, QUAD, 16, S.columns)
    if S.masks_tail:
        token = (
            tl.arange(0, TILES)[:, None, None] * 16 + tl.arange(0, QUAD)[:, None] * BLOCK + tl.arange(0, 16)
        )
        dots = tl.where(token[:, :, :, None] < visible - first_token, dots, -float("inf"))
    return tl.max(tl.max(dots, 0).reshape(QUAD, 2, 8, S.columns), 1)


@triton.jit
def _score_quad(
    cache: View,
    entries: tl.tensor,
    entry_stride: tl.tensor,
    live_blocks: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    visible: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """`[4 pages, columns]`: each page's largest product with each query."""
    row = tl.arange(0, QUAD * S.step)
    if S.packed or S.direct:
        # A load gives a warp 8 rows in turn, and the matrix unit gives it 16.
        slot, token = row // 8 % QUAD, row // 32 * 8 + row % 8
    else:
        slot, token = row // 16 % QUAD, row // 64 * 16 + row % 16
    page_id = tl.zeros((QUAD * S.step,), entries.dtype.element_ty)
    for block in tl.static_range(QUAD):
        page_id = tl.where(
            slot == block, tl.load(entries + tl.minimum(block, live_blocks - 1) * entry_stride), page_id
        )
    at = _addresses(page_address(cache, page_id, pages), token, S)
    if S.prefetch:
        thread = tl.arange(0, 128)
        own = page_address(
            cache, tl.load(entries + tl.minimum(thread // 32, live_blocks - 1) * entry_stride), pages
        )
        for part in tl.static_range(triton.cdiv(S.prefetch, 32)):
            line = part * 32 + thread % 32
            prefetch(own.to(tl.pointer_type(tl.uint8)) + line * 128, line < S.prefetch)

    best = tl.full((QUAD, 8, S.columns), -float("inf"), tl.float32)
    if S.loop == 1:
        for first in range(0, BLOCK, S.step):
            best = tl.maximum(best, _score_step(_load_keys(at, first, S), queries, first, visible, S))
    elif S.loop == 2:
        upcoming = _load_keys(at, 0, S)
        for first in range(0, BLOCK - S.step, S.step):
            loaded = upcoming
            upcoming = _load_keys(at, first + S.step, S)
            best = tl.maximum(best, _score_step(loaded, queries, first, visible, S))
        best = tl.maximum(best, _score_step(upcoming, queries, BLOCK - S.step, visible, S))
    elif S.packed or S.direct:
        loaded = ()
        for first in tl.static_range(0, S.ahead * S.step, S.step):
            loaded += (_load_keys(at, first, S),)
        for first in tl.static_range(0, BLOCK, S.step):
            if first + S.ahead * S.step < BLOCK:
                loaded += (_load_keys(at, first + S.ahead * S.step, S),)
            if S.pin:
                compute_now(live_blocks + pages * first)
            best = tl.maximum(best, _score_step(loaded[first // S.step], queries, first, visible, S))
    else:
        for first in tl.range(0, BLOCK, S.step, num_stages=S.ahead + 1):
            best = tl.maximum(best, _score_step(_load_keys(at, first, S), queries, first, visible, S))
    return tl.max(best, 1)


@triton.jit
def _score_decode(
    q: AlignedView,
    cache: AlignedView,
    score: View,
    table: View,
    seq_lens: View,
    requests: tl.int32,
    pages: tl.int32,
    width: tl.int32,
    init_blocks: tl.int32,
    local_blocks: tl.int32,
    S: tl.constexpr,
) -> None:
    if S.early:
        thread = tl.arange(0, 128)
        prefetch(seq_lens.ptr + thread * 8 * seq_lens.strides[0], thread * 8 < requests)
        sector = tl.program_id(0) * 128 + thread
        sectors = tl.cdiv(width, 8)
        prefetch(
            table.ptr + sector // sectors * table.strides[0] + sector % sectors * 8 * table.strides[1],
            sector < tl.minimum(sectors * requests, 8192),
        )
    follow_previous_kernel(S)
    group, rank, programs = _find_share(seq_lens, requests, width, S)

    # Each column is one head of one token of one member of the group.
    VECTORS: tl.constexpr = S.heads * S.query_len
    column = tl.arange(0, S.columns)
    member = column // VECTORS
    vector = tl.program_id(1) * S.columns + column % VECTORS
    request = group * S.group + member
    live = (member < S.group) & (request < requests) & (vector < VECTORS)
    row, head = request * S.query_len + vector // S.heads, vector % S.heads
    length = load_count(seq_lens, request, live)
    visible = length - (S.query_len - 1 - vector // S.heads)
    blocks = tl.minimum(block_count(length), width)
    dimension = tl.arange(0, WIDTH)
    if S.direct:
        dimension = dimension // 32 * 16 + dimension % 16 + dimension // 16 % 2 * 64
    queries = tl.load(
        (q.ptr + row * q.strides[0] + head * q.strides[1])[:, None] + dimension, live[:, None], other=0.0
    )
    if S.packed or S.direct:
        queries = operand_order(queries)
    queries = queries.to(tl.float8e4nv if S.fp8_dot else tl.bfloat16).T

    quads = tl.where(column % VECTORS == 0, tl.cdiv(blocks, QUAD), 0)
    ends = tl.cumsum(quads)
    for unit in range(rank, tl.sum(quads), programs):
        owner = tl.min(tl.where(ends > unit, member, S.group))
        first_block = (unit - tl.max(tl.where(ends <= unit, ends, 0))) * QUAD
        live_blocks = tl.minimum(tl.max(tl.where(member == owner, blocks, 0)) - first_block, QUAD)
        entries = table.ptr + (group * S.group + owner) * table.strides[0] + first_block * table.strides[1]

        shares = tl.minimum(blocks - first_block, QUAD) == live_blocks
        if S.group > 1:
            theirs = entries + (member - owner) * table.strides[0]
            alike = shares
            for slot in tl.static_range(QUAD):
                offset = tl.minimum(slot, live_blocks - 1) * table.strides[1]
                shares &= tl.load(theirs + offset, alike) == tl.load(entries + offset)
        if tl.min(tl.where(shares, member, S.group)) == owner:
            best = _score_quad(
                cache,
                entries,
                table.strides[1],
                live_blocks,
                pages,
                queries,
                visible - first_block * BLOCK,
                S,
            )
            block = first_block + tl.arange(0, QUAD)[:, None]
            seen = block_count(visible)
            scored = is_scored(block, seen, init_blocks, local_blocks)
            cells = score.ptr + head * score.strides[0] + row * score.strides[1]
            tl.store(cells + block, best, shares & (block < blocks) & scored)
            tl.store(
                cells + block, fixed_score(block, seen, local_blocks), shares & (block < blocks) & ~scored
            )


@cache
def _launcher(
    query_dtype: torch.dtype,
    cache_dtype: torch.dtype,
    token_stride: int,
    heads: int,
    query_len: int,
    masks_tail: bool,
) -> Launcher:
    vectors = heads * query_len
    columns = min(max(triton.next_power_of_2(vectors), TUNE.get("columns", 32)), 64)
    packed = cache_dtype == torch.uint8
    settings = Settings(
        heads=heads,
        query_len=query_len,
        columns=columns,
        group=min(max(columns // max(vectors, 1), 1), TUNE.get("group", 8)),
        packed=packed,
        fp8_dot=torch.bfloat16 not in (query_dtype, cache_dtype),
        token_stride=token_stride,
        masks_tail=masks_tail,
        step=TUNE.get("step", 32),
        ahead=TUNE.get("ahead", 2),
        prefetch=TUNE.get("prefetch", 0),
        direct=TUNE.get("direct", False) and not packed,
        evict=TUNE.get("evict", "evict_first"),
        loop=TUNE.get("loop", 0),
        pin=TUNE.get("pin", False),
        early=TUNE.get("early", False),
    )
    return Launcher(_score_decode, settings, num_warps=4, num_stages=1, maxnreg=TUNE.get("regs"))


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
) -> None:
    tokens, heads, _ = q_idx.shape
    requests, width, pages = tokens // query_len, minimax_m3.block_count(max_seq_len), index_cache.shape[0]
    launch = _launcher(
        q_idx.dtype, index_cache.dtype, index_cache.stride()[1], heads, query_len, local_blocks == 0
    )
    settings = launch.settings
    groups = -(-requests // settings.group)
    resident = multiprocessors(q_idx.device) * TUNE.get("ctas", 4)
    programs = min(requests * -(-width // 4), max(resident, 2 * groups)) if pages else 0
    launch(
        (programs, -(-heads * query_len // settings.columns), 1),
        (q_idx, index_cache, score, block_table, seq_lens),
        *(requests, pages, width, init_blocks, local_blocks),
    )
