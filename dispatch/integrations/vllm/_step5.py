"""vLLM's Step5 indexer functions."""

from typing import Any

from torch import Tensor

from ... import ops
from ...arguments import ArgumentError

update_verify = ops.summary_update
paged_mqa_logits_sm90 = ops.paged_mqa_logits


def indexer_norm_rope(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    k_bias: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    zero_centered: bool,
    native_rope: bool = False,
    *,
    num_groups: int = 1,
    decode_cache: Any = None,
    decode_ring: Any = None,
    decode_z: Tensor | None = None,
    decode_slots: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`decode_cache` is vLLM's `Step5SparseSummaryCache`, and `decode_ring` its `Step5CSATailRing`."""
    no_ring = decode_ring is None
    return ops.indexer_norm_rope(
        *(query, key, weights, q_weight, k_weight, k_bias, cos_sin_cache, positions),
        *(eps, zero_centered, native_rope),
        num_groups=num_groups,
        decode_cache=None if decode_cache is None else decode_cache.mean,
        decode_ring=None if no_ring else decode_ring.rows,
        decode_z=decode_z,
        decode_slots=decode_slots,
        decode_ring_base=None if no_ring else decode_ring.metadata().base,
        decode_ring_capacity=None if no_ring else decode_ring.capacity,
    )


def decode_summary_scores(
    query: Tensor,
    weights: Tensor,
    mean: Tensor,
    block_table: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    capacity: int,
    *,
    num_sms: int,
    row_groups: int = 1,
    query_len: int = 1,
) -> tuple[Tensor, ops.DecodeMetadata]:
    """The metadata has the fields of vLLM's `DecodeIndexerMetadata`."""
    batch = query, weights, mean, block_table, slots, seq_lens, capacity
    return ops.summary_scores_decode(*batch, num_sms=num_sms, row_groups=row_groups, query_len=query_len)


def select_regions(
    scores: Tensor,
    current: Tensor,
    topk: int,
    backend: str = "auto",
    *,
    topk_lengths: Tensor | None = None,
    paged_prefill: Any = None,
    sort: bool = True,
) -> Tensor:
    """Always sorted, as vLLM's is on Hopper, so that attention sums in the same order."""
    if paged_prefill is not None:
        raise ArgumentError("paged_prefill is given, but topk_regions writes no page lists")
    if backend not in ("auto", "per_row"):
        raise ArgumentError(f"backend is {backend!r}, but must be 'auto' or 'per_row'")
    return ops.topk_regions(scores, current, topk, topk_lengths=topk_lengths)
