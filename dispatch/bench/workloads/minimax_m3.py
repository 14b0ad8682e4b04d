"""Workloads of the MiniMax-M3 indexer."""

import torch
from torch import Tensor

from ...arguments import BF16, FP8, INT32, UINT8
from ...ops.minimax_m3 import (
    BLOCK_TOKENS,
    KEY_WIDTH,
    LOCAL_SCORE,
    NVFP4_CODE_BYTES,
    NVFP4_TOKEN_BYTES,
    block_count,
)
from .._workload import Call, K, M, table
from ._tensors import even_starts, normal, shuffled_pages

TOPK = 16
FORCED_BLOCKS = 0, 1
"""Initial, then local."""
_SCALE_BYTES = 0x20, 0x30
"""NVFP4 scales from 1/8 to 1/2, as keys of unit variance have."""


def index_cache_insert(cache: str, tokens: int) -> Call:
    keys, pool = normal(tokens, KEY_WIDTH), _cache(cache, max(64, 2 * block_count(tokens)))
    slots = torch.randperm(len(pool) * BLOCK_TOKENS)[:tokens]
    return Call((keys, pool, slots), bytes=keys.nbytes + tokens * pool[0, 0].nbytes)


def index_score_decode(
    cache: str, requests: int, context: int, heads: int, query_len: int, ragged: bool = False, shared: int = 0
) -> Call:
    """All requests have their first `shared` tokens in the same pages."""
    blocks, lengths, pages = shuffled_pages(requests, context, BLOCK_TOKENS, ragged)
    shared_pages = shared // BLOCK_TOKENS
    blocks[1:, :shared_pages] = blocks[0, :shared_pages]
    pool, queries = _cache(cache, pages), _queries(cache, requests * query_len, heads)
    scores = torch.empty(heads, len(queries), block_count(context))
    return Call(
        (queries, pool, scores, blocks, lengths, *FORCED_BLOCKS, query_len, context),
        bytes=(pages - (requests - 1) * shared_pages) * pool[0].nbytes,
        flops=2 * KEY_WIDTH * heads * query_len * pages * BLOCK_TOKENS,
    )


def index_score_prefill(cache: str, tokens: int, context: int, heads: int, requests: int = 1) -> Call:
    """The last `tokens` of each request."""
    blocks, lengths, pages = shuffled_pages(requests, context, BLOCK_TOKENS)
    pool, queries = _cache(cache, pages), _queries(cache, requests * tokens, heads)
    scores, starts = torch.empty(heads, len(queries), block_count(context)), even_starts(requests, tokens)
    return Call(
        (queries, pool, scores, blocks, starts, lengths, *FORCED_BLOCKS, tokens, context),
        bytes=pool.nbytes,
        flops=2 * KEY_WIDTH * heads * len(queries) * (context - tokens / 2),
    )


def index_topk_decode(requests: int, context: int, heads: int, query_len: int) -> Call:
    scores = _distinct_scores(heads, requests * query_len, block_count(context))
    return Call(
        (scores, _ids_for(scores), torch.full((requests,), context, dtype=INT32)),
        {"max_seq_len": context, "query_len": query_len},
        bytes=scores.nbytes,
    )


def index_topk_prefill(tokens: int, context: int, heads: int) -> Call:
    scores = _distinct_scores(heads, tokens, block_count(context))
    ids, own_block = _ids_for(scores), torch.arange(context - tokens, context, dtype=INT32) // BLOCK_TOKENS
    scores[:, torch.arange(tokens), own_block] = LOCAL_SCORE
    return Call(
        (scores, ids),
        {"max_seq_len": context, "num_valid_pages": own_block + 1},
        bytes=scores.nbytes * (context - tokens / 2) / context + ids.nbytes,
    )


def index_select_decode(cache: str, requests: int, context: int, heads: int, query_len: int) -> Call:
    return _selecting(index_score_decode(cache, requests, context, heads, query_len))


def index_select_prefill(cache: str, tokens: int, context: int, heads: int, requests: int = 1) -> Call:
    return _selecting(index_score_prefill(cache, tokens, context, heads, requests))


def _selecting(scoring: Call) -> Call:
    queries, pool, scores, *rest = scoring.args
    return Call((queries, pool, _ids_for(scores), *rest), bytes=scoring.bytes, flops=scoring.flops)


def _cache(kind: str, pages: int) -> Tensor:
    if kind != "nvfp4":
        return normal(pages, BLOCK_TOKENS, KEY_WIDTH, dtype={"fp8": FP8, "bf16": BF16}[kind])
    pool = torch.randint(256, (pages, BLOCK_TOKENS, NVFP4_TOKEN_BYTES), dtype=UINT8)
    pool.flatten(1)[:, NVFP4_CODE_BYTES:].random_(*_SCALE_BYTES)
    return pool


def _queries(cache: str, tokens: int, heads: int) -> Tensor:
    return normal(tokens, heads, KEY_WIDTH, dtype=BF16 if cache == "bf16" else FP8)


def _distinct_scores(heads: int, rows: int, width: int) -> Tensor:
    """Normal, with the column in the lowest bits. Without ties, every selector has the same right answer."""
    upper = torch.randn(heads, rows, width).view(INT32) & -(1 << (width - 1).bit_length())
    return (upper | torch.arange(width, dtype=INT32)).view(torch.float32)


def _ids_for(scores: Tensor) -> Tensor:
    return torch.empty(*scores.shape[:2], TOPK, dtype=INT32)


def _with_cache(kind: str, shapes: list[tuple[int, ...]]) -> list[tuple[object, ...]]:
    return [(kind, *shape) for shape in shapes]


_DECODES: list[tuple[int, ...]] = [
    (1, 128 * K, 4, 1),
    (8, 32 * K, 1, 4),
    (32, 128 * K, 1, 4),
    (32, 128 * K, 4, 4),
    (256, 8 * K, 1, 1),
]
_PREFILLS: list[tuple[int, ...]] = [
    (512, 128 * K, 1),
    (8 * K, 8 * K, 4),
    (8 * K, 128 * K, 1),
    (8 * K, 128 * K, 4),
]

SMALL = [
    *table(index_cache_insert, [("nvfp4", 512)]),
    *table(index_score_decode, [(cache, 4, 8 * K, 1, 4) for cache in ("nvfp4", "fp8", "bf16")]),
    *table(index_score_prefill, [("fp8", 256, 8 * K, 1)]),
    *table(index_topk_decode, [(32, 128 * K, 1, 4)]),
    *table(index_topk_prefill, [(512, 32 * K, 1)]),
    *table(index_select_decode, [("nvfp4", 4, 8 * K, 1, 4)]),
    *table(index_select_prefill, [("nvfp4", 256, 8 * K, 1)]),
]
PRODUCTION = [
    *table(index_cache_insert, [("nvfp4", 32), ("nvfp4", 8 * K), ("fp8", 8 * K)]),
    *table(index_score_decode, _with_cache("nvfp4", _DECODES) + _with_cache("fp8", _DECODES[:3])),
    *table(index_score_decode, [("bf16", 32, 128 * K, 1, 4)]),
    *table(index_score_decode, [(cache, 64, M, 1, 4) for cache in ("nvfp4", "fp8")], ragged=True),
    *table(index_score_decode, [(cache, 32, 128 * K, 1, 4) for cache in ("nvfp4", "fp8")], shared=120 * K),
    *table(index_score_prefill, _with_cache("fp8", _PREFILLS) + _with_cache("nvfp4", _PREFILLS[::2])),
    *table(index_topk_decode, [*_DECODES, (4, M, 1, 4)]),
    *table(index_topk_prefill, _PREFILLS),
    *table(index_select_decode, _with_cache("nvfp4", _DECODES) + _with_cache("fp8", _DECODES[:4])),
    *table(index_select_prefill, [*_with_cache("fp8", _PREFILLS[:3]), ("nvfp4", 8 * K, 128 * K, 1)]),
]
