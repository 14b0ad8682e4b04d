"""Functions with AITER's signatures and limits, which tests install as its modules.

Where AITER's host code raises, or its kernel would leave its tensors, these fail an assertion. Where the
meaning differs from ours, they follow AITER.
"""

import torch
from dispatch_backends.reference import minimax_m3, step5

FP8 = torch.float8_e4m3fn
DECODE_HEADS = 1, 2, 4


def _vector(values, length, highest):
    assert (values.dtype, values.shape, values.is_contiguous()) == (torch.int32, (length,), True)
    assert values.min() >= 0 and values.max() <= highest


def _table(table, rows, pages):
    assert (table.dtype, len(table), table.is_contiguous()) == (torch.int32, rows, True)
    assert table.min() >= 0 and table.max() < pages


def _scorer(q_idx, cache, score, block_table, seq_lens, requests, max_seq_len):
    assert q_idx.dtype == cache.dtype == FP8 and q_idx.is_contiguous() and cache.is_contiguous()
    assert max(score.stride()) < 2**31 and max_seq_len >= 1
    _table(block_table, requests, len(cache))
    _vector(seq_lens, requests, min(block_table.shape[1], score.shape[2]) * 128)


def pa_sparse_block_score_decode(
    q_idx,
    key_cache_idx,
    score,
    block_table,
    seq_lens,
    init_blocks=0,
    local_blocks=0,
    query_len=1,
    max_seq_len=0,
    rank=0,
    world=1,
):
    assert q_idx.shape[1] in DECODE_HEADS and q_idx.shape[1] * query_len <= 16
    _scorer(q_idx, key_cache_idx, score, block_table, seq_lens, len(q_idx) // query_len, max_seq_len)
    rest = init_blocks, local_blocks, query_len, max_seq_len
    minimax_m3.index_score_decode(q_idx, key_cache_idx, score, block_table, seq_lens, *rest)


def pa_sparse_block_score_prefill(
    q_idx,
    key_cache_idx,
    score,
    block_table,
    cu_seqlens_q,
    seq_lens,
    init_blocks=0,
    local_blocks=0,
    max_query_len=0,
    max_seq_len=0,
):
    assert q_idx.shape[1] in (1, 2) and max_query_len >= cu_seqlens_q.diff().max().clamp(min=1)
    _scorer(q_idx, key_cache_idx, score, block_table, seq_lens, len(cu_seqlens_q) - 1, max_seq_len)
    _vector(cu_seqlens_q, len(seq_lens) + 1, len(q_idx))
    rest = seq_lens, init_blocks, local_blocks, max_query_len, max_seq_len
    minimax_m3.index_score_prefill(q_idx, key_cache_idx, score, block_table, cu_seqlens_q, *rest)


def pa_sparse_block_topk(
    score,
    topk_idx,
    block_table,
    seq_lens,
    sparse_bt,
    sparse_ctx,
    max_seq_len=0,
    block_size=0,
    query_len=1,
    num_waves=0,
    num_valid_pages=None,
    row_req_id=None,
    kv_lens=None,
    num_kv_heads=1,
    pages_per_block=8,
):
    """Its candidates end with the padded width, not at `max_seq_len`."""
    heads, rows, k = topk_idx.shape
    width = next(width for width in (64 << step for step in range(8)) if width * block_size >= max_seq_len)
    assert (k, block_size, pages_per_block, num_kv_heads % heads) == (16, 128, 8, 0)
    assert score.shape[2] >= width and max(score.stride() + topk_idx.stride()) < 2**31
    assert (sparse_bt.shape, sparse_ctx.shape) == ((rows * num_kv_heads, 128), (rows * num_kv_heads,))
    assert topk_idx.dtype == block_table.dtype == sparse_bt.dtype == sparse_ctx.dtype == torch.int32
    if num_valid_pages is None:
        assert len(block_table) == rows // query_len
        _vector(seq_lens, len(block_table), block_table.shape[1] * 128)
        minimax_m3.index_topk_decode(score, topk_idx, seq_lens, max_seq_len=width * 128, query_len=query_len)
    else:
        _vector(num_valid_pages, rows, width)
        _vector(row_req_id, rows, len(block_table) - 1)
        _vector(kv_lens, rows, block_table.shape[1] * 128)
        minimax_m3.index_topk_prefill(
            score, topk_idx, max_seq_len=width * 128, num_valid_pages=num_valid_pages
        )


def flydsl_fp8_paged_mqa_logits(
    q_fp8,
    kv_cache,
    weights,
    out_logits,
    context_lens,
    kv_indices,
    max_model_len,
    *,
    Preshuffle=False,
    KVBlockSize=1,
    ChunkK=128,
    SplitKV=None,
    WavePerEU=2,
    TotalCuCount=None,
    variant=None,
    stream=None,
):
    """Row n of N sees `context_lens - (N - 1 - n)` keys. The other cells are not written."""
    requests, rows, heads, width = q_fp8.shape
    assert heads % 32 == 0 and width == 128 and not Preshuffle and kv_cache.shape[1] == KVBlockSize
    assert kv_cache.is_contiguous() and kv_cache.numel() < 2**31 and weights.is_contiguous()
    _table(kv_indices, requests, len(kv_cache))
    _vector(context_lens, requests, min(max_model_len, kv_indices.shape[1] * KVBlockSize))
    lengths, logits = context_lens[:, None] - torch.arange(rows).flip(0), torch.empty_like(out_logits)
    step5.paged_mqa_logits(
        q_fp8, kv_cache, weights, kv_indices, lengths, max_model_len, schedule_meta=None, out=logits
    )
    out_logits.copy_(logits.where(torch.arange(max_model_len) < lengths.view(-1, 1), out_logits))
