"""vLLM's MiniMax-M3 indexer. It has no NVFP4 scorer for Hopper, so it gets the same keys in an FP8 cache."""

import inspect
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from dispatch_backends.reference import nvfp4
from torch import Tensor
from vllm.models.minimax_m3.common.ops import index_topk as vllm

from dispatch.arguments import FP8, UINT8
from dispatch.bench import Staged, Steps
from dispatch.ops.minimax_m3 import BLOCK_TOKENS, INITIAL_SCORE, LOCAL_SCORE

_PAGES_AT_ONCE = 4096


@Staged
def index_score_decode(
    q: Tensor, cache: Tensor, score: Tensor, table: Tensor, lengths: Tensor, *sizes: int
) -> Steps:
    initial, local, query_len, max_seq_len = sizes
    batch = q, _readable(cache), table, lengths, max_seq_len
    options = initial, local, q.shape[1], query_len, query_len, score
    return Steps(partial(vllm.minimax_m3_index_decode_score, *batch, *options), _in_place)


@Staged
def index_select_decode(
    q: Tensor, cache: Tensor, ids: Tensor, table: Tensor, lengths: Tensor, *sizes: int
) -> Steps:
    initial, local, query_len, max_seq_len = sizes
    _retune("_topk_index_partial_kernel", ids.shape, max_seq_len)
    batch = q, _readable(cache), table, lengths, max_seq_len
    options = ids.shape[2], initial, local, q.shape[1], query_len, query_len, ids
    return Steps(partial(vllm.minimax_m3_index_decode, *batch, *options), _in_place)


@Staged
def index_topk_decode(
    score: Tensor, ids: Tensor, lengths: Tensor, *, max_seq_len: int, query_len: int
) -> Steps:
    """vLLM has no entry point for this, so its select is bound to a scorer that has the scores already."""
    _retune("_topk_index_partial_kernel", ids.shape, max_seq_len)
    names = vars(vllm) | {"minimax_m3_index_decode_score": lambda *_, **__: score}
    select = FunctionType(inspect.unwrap(vllm.minimax_m3_index_decode).__code__, names)
    batch = score.transpose(0, 1), None, None, lengths, max_seq_len
    options = ids.shape[2], 0, 0, len(score), query_len, query_len, ids, None
    return Steps(partial(select, *batch, *options), _in_place)


@Staged
def index_score_prefill(
    q: Tensor, cache: Tensor, score: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, *sizes: int
) -> Steps:
    """For one request. vLLM's scorer leaves the forced blocks to its top-k."""
    initial, local, max_query_len, max_seq_len = sizes
    prefix = lengths - starts.diff()

    def finish(raw: Tensor) -> None:
        block = torch.arange(score.shape[2], device=q.device)
        seen = (prefix + torch.arange(len(q), device=q.device))[:, None] // BLOCK_TOKENS + 1
        marked = raw[..., : len(block)].masked_fill(block < initial, INITIAL_SCORE)
        score.copy_(marked.masked_fill(block >= seen - local, LOCAL_SCORE).where(block < seen, score))

    batch = q, _readable(cache), table, starts, lengths, prefix
    return Steps(partial(vllm.minimax_m3_index_score, *batch, max_query_len, max_seq_len, q.shape[1]), finish)


@Staged
def index_topk_prefill(score: Tensor, ids: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> Steps:
    """For the last rows of one request of length `max_seq_len`, each with its own block forced."""
    _retune("_topk_index_kernel", ids.shape, max_seq_len)
    _, rows, k = ids.shape
    starts, prefix = num_valid_pages.new_tensor([0, rows]), num_valid_pages.new_tensor([max_seq_len - rows])
    return Steps(partial(vllm.minimax_m3_index_topk, score, starts, prefix, rows, k, 0, 1, ids), _in_place)


@Staged
def index_select_prefill(
    q: Tensor, cache: Tensor, ids: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, *sizes: int
) -> Steps:
    initial, local, max_query_len, max_seq_len = sizes
    _retune("_topk_index_kernel", ids.shape, max_seq_len)
    score, _ = index_score_prefill.prepare(q, cache, None, table, starts, lengths, *sizes)
    options = starts, lengths - starts.diff(), max_query_len, ids.shape[2], initial, local, ids
    return Steps(lambda: vllm.minimax_m3_index_topk(score(), *options), _in_place)


def _readable(cache: Tensor) -> Tensor:
    if cache.dtype != UINT8:
        return cache
    return torch.cat([nvfp4.dequantise(pages).to(FP8) for pages in cache.split(_PAGES_AT_ONCE)])


@lru_cache(maxsize=1)
def _retune(kernel: str, *shape: Any) -> None:
    """vLLM would keep the tile that it tuned for the first shape. It gets its best for each."""
    getattr(vllm, kernel).fn.cache.clear()


def _in_place(_: Tensor) -> None:
    return None
