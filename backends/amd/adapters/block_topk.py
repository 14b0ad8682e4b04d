"""AITER's block top-k. It always expands its choice into a page table too, which goes to scratch memory."""

from typing import Any

import torch
from aiter.ops import msa_attention
from torch import Tensor

from dispatch.ops.minimax_m3 import BLOCK_TOKENS, block_count

from .calling import AiterFunction, bounded, has_32_bit_strides

_topk = AiterFunction(
    msa_attention,
    "pa_sparse_block_topk",
    "score topk_idx block_table seq_lens sparse_bt sparse_ctx max_seq_len block_size query_len "
    "num_valid_pages row_req_id kv_lens num_kv_heads pages_per_block",
)
_K = 16
_PAGES_PER_BLOCK = 8
_STRIP, _WIDEST = 64, 8192


def declines(
    score: Tensor, topk_idx: Tensor, *_: Tensor, max_seq_len: int, query_len: int = 1, **__: Tensor
) -> str | None:
    if topk_idx.shape[2] != _K or topk_idx.dtype is not torch.int32:
        return f"AITER's top-k writes {_K} int32 ids"
    width = max(_STRIP, 1 << (block_count(max_seq_len) - 1).bit_length())
    if width > min(score.shape[2], _WIDEST):
        return f"AITER's top-k needs score padded to a power of two, from {_STRIP} to {_WIDEST} columns"
    # With more query tokens than that, clamping a length would take a block from a request's first rows.
    if query_len > BLOCK_TOKENS or not (
        max_seq_len and topk_idx.numel() and has_32_bit_strides(score, topk_idx)
    ):
        return "the batch is empty, or too large for AITER"
    return _topk.misfit


def _select(score: Tensor, topk_idx: Tensor, requests: int, max_seq_len: int, **rows: Any) -> None:
    """The table's values reach only the scratch memory, so one row of anything serves all requests."""
    heads, tokens, _ = topk_idx.shape
    _topk(
        score,
        score=score,
        topk_idx=topk_idx,
        block_table=topk_idx.new_empty(block_count(max_seq_len)).expand(requests, -1),
        sparse_bt=topk_idx.new_empty((tokens * heads, _K * _PAGES_PER_BLOCK)),
        sparse_ctx=topk_idx.new_empty(tokens * heads),
        max_seq_len=max_seq_len,
        block_size=BLOCK_TOKENS,
        num_kv_heads=heads,
        pages_per_block=_PAGES_PER_BLOCK,
        **rows,
    )


def index_topk_decode(
    score: Tensor, topk_idx: Tensor, seq_lens: Tensor, *, max_seq_len: int, query_len: int
) -> None:
    requests = score.shape[1] // query_len
    lengths = bounded(seq_lens[:requests], block_count(max_seq_len) * BLOCK_TOKENS)
    _select(score, topk_idx, requests, max_seq_len, seq_lens=lengths, query_len=query_len)


def index_topk_prefill(score: Tensor, topk_idx: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> None:
    """Every row passes for one of a request with no tokens, whose page table is empty."""
    counts = bounded(num_valid_pages[: score.shape[1]], block_count(max_seq_len))
    zeros = torch.zeros_like(counts)
    _select(
        score,
        topk_idx,
        1,
        max_seq_len,
        num_valid_pages=counts,
        seq_lens=zeros,
        row_req_id=zeros,
        kv_lens=zeros,
    )
