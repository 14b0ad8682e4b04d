"""vLLM's MiniMax-M3 indexer functions."""

import torch
from torch import Tensor

from ... import ops
from ...arguments import FP32, INT32, ArgumentError
from ...ops.minimax_m3 import BLOCK_TOKENS, INITIAL_SCORE, LOCAL_SCORE, block_count

_SCORE_WIDTH_STEP = 16


def minimax_m3_index_decode_score(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    init_blocks: int,
    local_blocks: int,
    num_kv_heads: int,
    decode_query_len: int,
    max_decode_query_len: int,
    score_out: Tensor | None = None,
) -> Tensor:
    _require_heads(idx_q, num_kv_heads)
    score = _new_scores(idx_q, max_seq_len) if score_out is None else score_out
    sizes = init_blocks, local_blocks, decode_query_len, max_seq_len
    ops.index_score_decode(idx_q, index_kv_cache, score, block_table, seq_lens, *sizes)
    return score


def minimax_m3_index_decode(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    num_kv_heads: int,
    decode_query_len: int,
    max_decode_query_len: int,
    out: Tensor | None = None,
    score_out: Tensor | None = None,
) -> Tensor:
    if score_out is not None:
        raise ArgumentError("score_out is given, but the fused select keeps no scores")
    _require_heads(idx_q, num_kv_heads)
    ids = _ids(out, (num_kv_heads, idx_q.shape[0], topk), idx_q)
    sizes = init_blocks, local_blocks, decode_query_len, max_seq_len
    ops.index_select_decode(idx_q, index_kv_cache, ids, block_table, seq_lens, *sizes)
    return ids


def minimax_m3_index_score(
    idx_q: Tensor,
    index_kv_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    max_seq_len: int,
    num_kv_heads: int,
) -> Tensor:
    """No block is forced yet. `prefix_lens` must be `seq_lens` less the query lengths, as it is in vLLM."""
    _require_heads(idx_q, num_kv_heads)
    score, sizes = _new_scores(idx_q, max_seq_len), (0, 0, max_query_len, max_seq_len)
    ops.index_score_prefill(idx_q, index_kv_cache, score, block_table, cu_seqlens_q, seq_lens, *sizes)
    return score


def minimax_m3_index_topk(
    score: Tensor,
    cu_seqlens_q: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    out: Tensor | None = None,
) -> Tensor:
    """vLLM forces blocks here and not in its scorer. So they are marked in `score`, then restored."""
    heads, rows, width = score.shape
    ids, last = _ids(out, (heads, rows, topk), score), _last_blocks(cu_seqlens_q, prefix_lens, rows)
    local = (last[:, None] - torch.arange(local_blocks, device=score.device)).clamp_(0, width - 1)
    local, initial = local.expand(heads, -1, -1), score[..., :init_blocks]
    local_scores, initial_scores = score.gather(2, local), initial.clone()
    try:
        initial.fill_(INITIAL_SCORE)
        score.scatter_(2, local, LOCAL_SCORE)
        ops.index_topk_prefill(score, ids, max_seq_len=width * BLOCK_TOKENS, num_valid_pages=last + 1)
    finally:
        initial.copy_(initial_scores)
        score.scatter_(2, local, local_scores)
    return ids


def _last_blocks(starts: Tensor, prefix_lens: Tensor, rows: int) -> Tensor:
    """The block that holds each row's own token."""
    row = torch.arange(rows, device=starts.device)
    request = torch.searchsorted(starts[1:-1], row, right=True)
    return (row + (prefix_lens[: len(starts) - 1] - starts[:-1])[request]) // BLOCK_TOKENS


def _require_heads(idx_q: Tensor, num_kv_heads: int) -> None:
    if idx_q.shape[1:2] != (num_kv_heads,):
        raise ArgumentError(f"idx_q has shape {list(idx_q.shape)}, but must have {num_kv_heads} heads")


def _new_scores(idx_q: Tensor, max_seq_len: int) -> Tensor:
    width = -(-block_count(max_seq_len) // _SCORE_WIDTH_STEP) * _SCORE_WIDTH_STEP
    return idx_q.new_empty((idx_q.shape[1], idx_q.shape[0], width), dtype=FP32)


def _ids(out: Tensor | None, shape: tuple[int, int, int], like: Tensor) -> Tensor:
    if out is None:
        return like.new_empty(shape, dtype=INT32)
    if (ids := out[:, : shape[1]]).shape != shape:
        raise ArgumentError(f"out has shape {list(out.shape)}, but its first rows must have {list(shape)}")
    return ids
