"""The fused decode select: the FlyDSL scorer writes to scratch memory, and the FlyDSL top-k follows."""

from typing import Any

import torch
from torch import Tensor

from dispatch.ops.minimax_m3 import block_count

from .score_decode import index_score_decode
from .topk import index_topk_decode


def index_select_decode(
    q_idx: Tensor, index_cache: Tensor, topk_idx: Tensor, block_table: Tensor, seq_lens: Tensor, *rest: Any
) -> None:
    *_, query_len, max_seq_len = rest
    score = q_idx.new_empty((*topk_idx.shape[:2], block_count(max_seq_len)), dtype=torch.float32)
    index_score_decode(q_idx, index_cache, score, block_table, seq_lens, *rest)
    index_topk_decode(score, topk_idx, seq_lens, max_seq_len=max_seq_len, query_len=query_len)
