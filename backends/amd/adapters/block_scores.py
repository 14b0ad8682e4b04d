"""AITER's block scorers, for FP8 queries and an FP8 cache."""

from typing import Any

from aiter.ops import msa_attention
from torch import Tensor

from dispatch.arguments import FP8
from dispatch.ops.minimax_m3 import block_count

from .calling import AiterFunction, bounded, has_32_bit_strides, is_packed

_COMMON = "q_idx key_cache_idx score block_table seq_lens init_blocks local_blocks max_seq_len"
_decode = AiterFunction(msa_attention, "pa_sparse_block_score_decode", f"{_COMMON} query_len")
_prefill = AiterFunction(
    msa_attention, "pa_sparse_block_score_prefill", f"{_COMMON} cu_seqlens_q max_query_len"
)
_DECODE_HEADS = (1, 2, 4) if "world" in _decode.parameters else (1, 2)
"""The kernels for four heads came with context parallelism."""
_MATRIX_COLUMNS = 16
_MOST_REQUESTS = 2**16 - 1
_LONGEST = 2**30
"""AITER rounds lengths up in 32 bits."""


def _declines(
    heads: tuple[int, ...], q_idx: Tensor, cache: Tensor, score: Tensor, requests: int, max_seq_len: int
) -> str | None:
    if q_idx.dtype is not FP8 or cache.dtype is not FP8:
        return "AITER's scorers take FP8 queries and an FP8 cache"
    if q_idx.shape[1] not in heads:
        return f"AITER's scorer takes {' or '.join(map(str, heads))} heads"
    if not (is_packed(q_idx) and is_packed(cache) and has_32_bit_strides(score)):
        return "AITER's scorers need contiguous, aligned inputs, and 32-bit strides"
    if not (0 < requests <= _MOST_REQUESTS and 0 < max_seq_len <= _LONGEST and len(cache) and len(q_idx)):
        return "the batch is empty, or too large for AITER"
    return None


def declines_decode(q_idx: Tensor, index_cache: Tensor, score: Tensor, *rest: Any) -> str | None:
    *_, query_len, max_seq_len = rest
    if q_idx.shape[1] * query_len > _MATRIX_COLUMNS:
        return f"AITER's decode scorer takes at most {_MATRIX_COLUMNS} query vectors of a request"
    requests = len(q_idx) // query_len
    return _decode.misfit or _declines(_DECODE_HEADS, q_idx, index_cache, score, requests, max_seq_len)


def declines_prefill(q_idx: Tensor, index_cache: Tensor, score: Tensor, *rest: Any) -> str | None:
    _, cu_seqlens_q, *_, max_query_len, max_seq_len = rest
    requests = len(cu_seqlens_q) - 1 if max_query_len else 0
    return _prefill.misfit or _declines((1, 2), q_idx, index_cache, score, requests, max_seq_len)


def _paging(cache: Tensor, table: Tensor, seq_lens: Tensor, requests: int, longest: int) -> dict[str, Any]:
    return {
        "key_cache_idx": cache,
        "block_table": bounded(table[:requests, : block_count(longest)], len(cache) - 1),
        "seq_lens": bounded(seq_lens[:requests], longest),
        "max_seq_len": longest,
    }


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
    _decode(
        score,
        q_idx=q_idx,
        score=score,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        query_len=query_len,
        **_paging(index_cache, block_table, seq_lens, len(q_idx) // query_len, max_seq_len),
    )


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
    _prefill(
        score,
        q_idx=q_idx,
        score=score,
        cu_seqlens_q=bounded(cu_seqlens_q, len(q_idx)),
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        max_query_len=min(max_query_len, len(q_idx)),
        **_paging(index_cache, block_table, seq_lens, len(cu_seqlens_q) - 1, max_seq_len),
    )
