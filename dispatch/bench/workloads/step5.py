"""Workloads of the Step5 indexer."""

import torch
from torch import Tensor

from ...arguments import FP8, INT32, UINT8
from ...ops.step5 import CHANNELS, REGION_TOKENS, SCORED_HEADS
from .._workload import Call, K, M, table
from ._tensors import even_starts, normal, shuffled_pages

GROUP_HEADS = 4
ROTATED = 32
MAX_POSITION = 128 * K
TOPK = 512
PAGE_REGIONS = 8
PAGE_TOKENS = PAGE_REGIONS * REGION_TOKENS
RING_CAPACITY = 48
_RING_ROW_BYTES = 2 * CHANNELS * 2
_FP32_BYTES = 4


def indexer_norm_rope(tokens: int, groups: int, fused: bool = False) -> Call:
    """If `fused`, each token is a request of its own, and also updates the summaries."""
    heads, positions = groups * GROUP_HEADS, torch.randint(MAX_POSITION, (tokens,))
    query, key = normal(tokens, heads * CHANNELS), normal(tokens, CHANNELS)
    options: dict[str, object] = {"num_groups": groups}
    moved = query.nbytes + 2 * key.nbytes + tokens * groups * SCORED_HEADS * (CHANNELS + _FP32_BYTES)
    if fused:
        # Every eighth token closes its region, starting with the first: that is the slow path.
        positions += (torch.arange(tokens) - 1) % REGION_TOKENS - positions % REGION_TOKENS
        options |= {
            "decode_cache": _summaries(tokens),
            "decode_ring": _ring(tokens),
            "decode_z": normal(tokens, CHANNELS),
            "decode_slots": torch.randperm(tokens) * PAGE_TOKENS + positions % PAGE_TOKENS,
            "decode_ring_base": torch.randperm(tokens) * RING_CAPACITY,
            "decode_ring_capacity": RING_CAPACITY,
        }
        moved += key.nbytes + 2 * tokens * _RING_ROW_BYTES * (REGION_TOKENS - 1) // REGION_TOKENS
    parameters = *normal(3, CHANNELS), normal(MAX_POSITION, ROTATED)
    return Call((query, key, normal(tokens, heads), *parameters, positions, 1e-5, True), options, bytes=moved)


def summary_update(requests: int, query_len: int) -> Call:
    """The requests start at every place in a region in turn."""
    first = torch.arange(requests) % REGION_TOKENS + REGION_TOKENS - 1
    blocks, _, pages = shuffled_pages(requests, query_len + 2 * REGION_TOKENS, PAGE_TOKENS)
    positions = first[:, None] + torch.arange(query_len)
    slots = blocks.gather(1, positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS
    bases = (torch.randperm(requests) * RING_CAPACITY).repeat_interleave(query_len)
    key, z = normal(2, requests * query_len, 1, CHANNELS)
    batch = slots.flatten(), even_starts(requests, query_len), (first + query_len).to(INT32), bases
    kept = requests * min(query_len, RING_CAPACITY)
    return Call(
        (key, z, *batch, _summaries(pages), _ring(requests), RING_CAPACITY),
        bytes=(len(key) + kept) * _RING_ROW_BYTES + len(key) // REGION_TOKENS * CHANNELS,
    )


def summary_scores_decode(
    requests: int, context: int, groups: int, query_len: int, ragged: bool = False
) -> Call:
    blocks, lengths, pages = shuffled_pages(requests, context, PAGE_TOKENS, ragged)
    mean, tokens = _summaries(pages), requests * query_len
    scores = pages * PAGE_REGIONS * groups * query_len
    return Call(
        (*_queries(tokens, groups), mean, blocks, torch.arange(tokens), lengths, context // REGION_TOKENS),
        {"row_groups": groups, "query_len": query_len},
        bytes=mean.nbytes + scores * _FP32_BYTES,
        flops=2 * CHANNELS * SCORED_HEADS * scores,
    )


def paged_mqa_logits(requests: int, keys: int, heads: int, query_len: int, width: int) -> Call:
    """Width 256 has Step5's pages. Width 128 has DeepSeek's, and a length for each row."""
    page_keys, rows = {256: 32, 128: 64}[width], requests * query_len
    blocks, lengths, pages = shuffled_pages(requests, keys, page_keys)
    if width == 128:
        lengths = lengths[:, None].repeat(1, query_len)
    parts = normal(pages, page_keys * width, dtype=FP8), torch.rand(pages, page_keys)
    pool = torch.cat([part.view(UINT8) for part in parts], 1).view(pages, page_keys, 1, -1)
    queries = normal(requests, query_len, heads, width, dtype=FP8)
    return Call(
        (queries, pool, torch.rand(rows, heads), blocks, lengths, keys),
        bytes=pool.nbytes + rows * keys * _FP32_BYTES,
        flops=2 * width * heads * rows * keys,
    )


def topk_regions(rows: int, regions: int, tied: bool = False) -> Call:
    """If `tied`, the scores are like real ones at their worst: most are 0, the rest in tight clusters."""
    scores, current = torch.randn(rows, regions).abs(), torch.full((rows,), regions - 1)
    if tied:
        scores = (scores - 1).relu().mul(4).ceil() * (1 + torch.randint_like(scores, 64) * 2**-20)
    return Call((scores, current, TOPK), {"topk_lengths": current.to(INT32)}, bytes=scores.nbytes)


def summary_select_prefill(tokens: int, context: int, groups: int, requests: int = 1) -> Call:
    """The last `tokens` of each request."""
    blocks, lengths, pages = shuffled_pages(requests, context, PAGE_TOKENS)
    (query, weights), mean = _queries(requests * tokens, groups), _summaries(pages)
    return Call(
        (
            query,
            weights,
            mean,
            blocks,
            even_starts(requests, tokens),
            lengths,
            context // REGION_TOKENS,
            TOPK,
        ),
        bytes=query.nbytes + mean.nbytes + len(query) * groups * (TOPK + 1) * torch.int64.itemsize,
        flops=2 * query.numel() * (context - tokens / 2) / REGION_TOKENS,
    )


def _queries(tokens: int, groups: int) -> tuple[Tensor, Tensor]:
    weights = torch.rand(tokens, groups, SCORED_HEADS)
    return normal(*weights.shape, CHANNELS, dtype=FP8), weights


def _summaries(pages: int) -> Tensor:
    return normal(pages, PAGE_REGIONS, CHANNELS, dtype=FP8).view(UINT8)


def _ring(requests: int) -> Tensor:
    return normal(requests * RING_CAPACITY, 2 * CHANNELS)


SMALL = [
    *table(indexer_norm_rope, [(256, 1)]),
    *table(indexer_norm_rope, [(32, 1)], fused=True),
    *table(summary_update, [(2, 512)]),
    *table(summary_scores_decode, [(4, 16 * K, 1, 4)]),
    *table(paged_mqa_logits, [(4, 2 * K, 8, 1, 256), (4, 2 * K, 64, 1, 128)]),
    *table(topk_regions, [(8, 16 * K)]),
    *table(summary_select_prefill, [(128, 8 * K, 1)]),
]
PRODUCTION = [
    *table(indexer_norm_rope, [(1, 1), (32, 1), (256, 4), (8 * K, 1), (8 * K, 4)]),
    *table(indexer_norm_rope, [(1, 1), (32, 1), (256, 4)], fused=True),
    *table(summary_update, [(32, 4), (256, 4), (4, 2 * K), (1, 8 * K)]),
    *table(summary_scores_decode, [(1, 128 * K, 1, 1), (8, 32 * K, 1, 1), (256, 8 * K, 1, 1)]),
    *table(summary_scores_decode, [(32, 128 * K, 1, 1), (32, 128 * K, 1, 4), (32, 128 * K, 4, 1)]),
    *table(summary_scores_decode, [(64, M, 1, 1)], ragged=True),
    *table(paged_mqa_logits, [(1, 16 * K, 8, 1), (32, 16 * K, 8, 1)], width=256),
    *table(paged_mqa_logits, [(32, 16 * K, 4, 2), (128, 4 * K, 16, 2)], width=256),
    *table(paged_mqa_logits, [(1, 128 * K, 64, 1), (32, 32 * K, 64, 1)], width=128),
    *table(paged_mqa_logits, [(32, 32 * K, 64, 2), (128, 8 * K, 32, 1)], width=128),
    *table(topk_regions, [(1, 16 * K), (32, 16 * K), (128, 16 * K), (256, K), (4, 128 * K), (2 * K, 16 * K)]),
    *table(topk_regions, [(32, 16 * K), (4, 128 * K)], tied=True),
    *table(summary_select_prefill, [(8 * K, 8 * K, 1), (8 * K, 128 * K, 1)]),
]
