"""The fused selects: scores go to scratch memory, and the top-k's launch overlaps the scorer."""

import torch
from torch import Tensor

from dispatch.ops.minimax_m3 import block_count

from .score_decode import index_score_decode
from .score_prefill import score_rows
from .topk import topk_rows

SCRATCH_BYTES = 250 * 2**20
"""For prefill scores. It leaves room for the allocator's rounding within 256 MiB."""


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
    (tokens, heads, _), width = q_idx.shape, block_count(max_seq_len)
    score = q_idx.new_empty(heads, tokens, width, dtype=torch.float32)
    index_score_decode(
        q_idx, index_cache, score, block_table, seq_lens, init_blocks, local_blocks, query_len, max_seq_len
    )
    topk_rows(score, topk_idx, seq_lens, width, 0, tokens, query_len=query_len)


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
    (tokens, heads, _), width = q_idx.shape, block_count(max_seq_len)
    window = max(1, min(tokens, SCRATCH_BYTES // max(1, heads * width * 4)))
    score = q_idx.new_empty((heads, window, width), dtype=torch.float32)
    for first in range(0, max(tokens, 1), window):  # Once even with no rows, for a warm-up.
        rows = width, first, min(first + window, tokens)
        score_rows(
            q_idx, index_cache, score, block_table, cu_seqlens_q, seq_lens, init_blocks, local_blocks, *rows
        )
        topk_rows(score, topk_idx, seq_lens, *rows, starts=cu_seqlens_q)
