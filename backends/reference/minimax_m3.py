"""The MiniMax-M3 indexer ops."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dispatch.arguments import FP8
from dispatch.distributed import Shard, with_scorer
from dispatch.formats import to_fp8
from dispatch.ops.minimax_m3 import BLOCK_TOKENS, INITIAL_SCORE, KEY_WIDTH, LOCAL_SCORE, block_count

from . import nvfp4
from .indexing import arange, chunks, put, ragged_requests, take
from .numerics import best_columns, dot


def index_cache_insert(index_k: Tensor, index_cache: Tensor, slot_mapping: Tensor) -> None:
    for rows in chunks(len(index_k), KEY_WIDTH * 8):
        keys, slots = index_k[rows], slot_mapping[rows]
        place = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        if index_cache.dtype == torch.uint8:
            for region, values in zip(nvfp4.regions(index_cache), nvfp4.quantise(keys), strict=True):
                put(region, place, values)
        else:
            put(index_cache, place, to_fp8(keys) if index_cache.dtype == FP8 else keys)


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
    for batch in _decode_batches(q_idx, block_table, seq_lens, query_len, max_seq_len):
        batch.write_scores(index_cache, init_blocks, local_blocks, score)


def _score_shard(
    shard: Shard,
    index_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    query_len: int,
    max_seq_len: int,
) -> None:
    taken = slice(shard.rank, None, shard.ranks)
    for batch in _decode_batches(shard.queries, block_table, seq_lens, query_len, max_seq_len, taken):
        batch.write_scores(index_cache, init_blocks, local_blocks, *shard.scores)


index_score_push_cp = with_scorer(_score_shard)


def index_score_prefill(
    q_idx: Tensor,
    index_cache: Tensor,
    score: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    max_query_len: int,
    max_seq_len: int,
) -> None:
    for batch in _prefill_batches(q_idx, block_table, cu_seqlens_q, seq_lens, max_seq_len):
        batch.write_scores(index_cache, init_blocks, local_blocks, score)


def index_topk_decode(
    score: Tensor, topk_idx: Tensor, seq_lens: Tensor, *, max_seq_len: int, query_len: int
) -> None:
    visible = _visible_tokens(seq_lens[: score.shape[1] // query_len], query_len)
    index_topk_prefill(
        score, topk_idx, max_seq_len=max_seq_len, num_valid_pages=block_count(visible).flatten()
    )


def index_topk_prefill(score: Tensor, topk_idx: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> None:
    heads, tokens, k = topk_idx.shape
    width = block_count(max_seq_len)
    for rows in chunks(tokens, heads * width):
        scores = score[:, rows, :width].nan_to_num(-math.inf, math.inf, -math.inf)
        topk_idx[:, rows] = best_columns(scores, num_valid_pages[rows], k, larger_first=True)


def index_select_decode(
    q_idx: Tensor,
    index_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    query_len: int,
    max_seq_len: int,
) -> None:
    for batch in _decode_batches(q_idx, block_table, seq_lens, query_len, max_seq_len):
        batch.write_best(index_cache, init_blocks, local_blocks, topk_idx)


def index_select_prefill(
    q_idx: Tensor,
    index_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    init_blocks: int,
    local_blocks: int,
    max_query_len: int,
    max_seq_len: int,
) -> None:
    topk_idx.fill_(-1)
    for batch in _prefill_batches(q_idx, block_table, cu_seqlens_q, seq_lens, max_seq_len):
        batch.write_best(index_cache, init_blocks, local_blocks, topk_idx)


class _Batch:
    """Consecutive query rows: the last Q tokens of each of R requests, against the `taken` blocks."""

    def __init__(
        self, q_idx: Tensor, rows: slice, table: Tensor, seq_lens: Tensor, taken: slice = slice(None)
    ) -> None:
        self.rows, self.table, self.seq_lens = rows, table[:, taken], seq_lens.long()
        self.blocks = arange(table.shape[1], table)[taken]
        self.queries = q_idx[rows].double().unflatten(0, (len(table), -1))  # [R, Q, H, 128]
        self.visible = _visible_tokens(seq_lens, self.queries.shape[1])  # [R, Q]

    def write_scores(self, cache: Tensor, init_blocks: int, local_blocks: int, *outputs: Tensor) -> None:
        """Each output takes an equal part of the heads."""
        held = self.blocks < block_count(self.seq_lens)[:, None].expand_as(self.visible).reshape(-1, 1)
        parts = self._scores(cache, init_blocks, local_blocks).unflatten(0, (len(outputs), len(outputs[0])))
        for output, scores in zip(outputs, parts, strict=True):
            cells = output[:, self.rows, : len(self.blocks)]
            cells.copy_(torch.where(held, scores, cells))

    def write_best(self, cache: Tensor, init_blocks: int, local_blocks: int, topk_idx: Tensor) -> None:
        index_topk_prefill(
            self._scores(cache, init_blocks, local_blocks),
            topk_idx[:, self.rows],
            max_seq_len=self.table.shape[1] * BLOCK_TOKENS,
            num_valid_pages=block_count(self.visible).flatten(),
        )

    def _scores(self, cache: Tensor, init_blocks: int, local_blocks: int) -> Tensor:
        """`[H, R * Q, blocks]`, with the forced and invisible blocks marked."""
        requests, query_len, heads, _ = self.queries.shape
        width = self.table.shape[1]
        scores = self.queries.new_empty((requests, query_len, heads, width), dtype=torch.float32)
        visible = self.visible[..., None, None]
        for blocks in chunks(width, requests * BLOCK_TOKENS * max(KEY_WIDTH, query_len * heads)):
            pages = take(cache, self.table[:, blocks])
            keys = nvfp4.dequantise(pages) if cache.dtype == torch.uint8 else pages
            dots = dot(self.queries.flatten(1, 2), keys.flatten(1, 2)).unflatten(1, (query_len, heads))
            tokens = (self.blocks[blocks, None] * BLOCK_TOKENS + arange(BLOCK_TOKENS, cache)).flatten()
            dots.masked_fill_(tokens >= visible, -math.inf)
            scores[..., blocks] = dots.unflatten(-1, (-1, BLOCK_TOKENS)).amax(-1)
        scores.masked_fill_(self.blocks < init_blocks, INITIAL_SCORE)
        scores.masked_fill_(self.blocks >= block_count(visible) - local_blocks, LOCAL_SCORE)
        scores.masked_fill_(self.blocks >= block_count(visible), -math.inf)
        return scores.flatten(0, 1).transpose(0, 1)


def _decode_batches(
    q_idx: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_len: int,
    max_seq_len: int,
    taken: slice = slice(None),
) -> Iterator[_Batch]:
    tokens, heads, _ = q_idx.shape
    width = block_count(max_seq_len)
    if q_idx.is_cpu and tokens:  # Here a length costs nothing to read, and the bound may be far above it.
        width = min(width, block_count(max(0, int(seq_lens[: tokens // query_len].max()))))
    per_request = max(query_len * heads * max(width, BLOCK_TOKENS), BLOCK_TOKENS * KEY_WIDTH)
    for requests in chunks(tokens // query_len, per_request):
        rows = slice(requests.start * query_len, requests.stop * query_len)
        yield _Batch(q_idx, rows, block_table[requests, :width], seq_lens[requests], taken)


def _prefill_batches(
    q_idx: Tensor, block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor, max_seq_len: int
) -> Iterator[_Batch]:
    """Each piece of a request's rows is a decode step of that request, as long as it then was."""
    tokens, heads, _ = q_idx.shape
    for request, owned, length in ragged_requests(cu_seqlens_q, seq_lens, tokens):
        width = block_count(min(length, max_seq_len))
        for piece in chunks(owned.stop - owned.start, heads * max(width, BLOCK_TOKENS)):
            rows = slice(owned.start + piece.start, owned.start + piece.stop)
            later = owned.stop - rows.stop
            seen = block_count(max(0, min(length - later, max_seq_len)))
            one = slice(request, request + 1)
            yield _Batch(q_idx, rows, block_table[one, :seen], seq_lens[one].long() - later)


def _visible_tokens(seq_lens: Tensor, query_len: int) -> Tensor:
    return (seq_lens.long()[:, None] - query_len + 1 + arange(query_len, seq_lens)).clamp(min=0)
