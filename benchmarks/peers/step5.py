"""vLLM's Step5 indexer."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from dispatch_backends.common.launch import multiprocessors
from dispatch_backends.reference.indexing import owners
from torch import Tensor
from vllm.models.step5.nvidia.ops import indexer_norm_rope as norm_rope
from vllm.models.step5.nvidia.ops import prefill_indexer_metadata, sparse_indexer, sparse_indexer_scores
from vllm.models.step5.nvidia.ops import summary_update as update

from dispatch.bench import Staged, Steps
from dispatch.ops import DecodeMetadata
from dispatch.ops.step5 import REGION_TOKENS


@Staged
def indexer_norm_rope(
    *args: Any,
    decode_cache: Tensor | None,
    decode_ring: Tensor | None,
    decode_ring_base: Tensor | None,
    decode_ring_capacity: int | None,
    **options: Any,
) -> Steps:
    if decode_cache is not None:
        ring = ring_object(decode_ring, decode_ring_base, decode_ring_capacity)
        options |= {"decode_cache": SimpleNamespace(mean=decode_cache), "decode_ring": ring}
    return Steps(partial(norm_rope.indexer_norm_rope, *args, **options))


@Staged
def summary_update(
    key: Tensor, z: Tensor, slots: Tensor, starts: Tensor, lengths: Tensor, bases: Tensor, *state: Any
) -> Steps:
    """vLLM has one function for speculative steps, and another for prefill."""
    if len(key) <= REGION_TOKENS * len(lengths):
        return Steps(partial(update.update_verify, key, z, slots, starts, lengths, bases, *state))
    capacity, (request, positions) = state[-1], rows_of(starts, lengths, len(key))
    groups = update.build_prefill_groups(slots, positions, request, starts)
    ring_rows = (bases + positions % capacity).where(positions >= lengths[request] - capacity, -1)
    return Steps(partial(update.update_prefill, key, z, groups, positions, bases, ring_rows, *state))


@Staged
def summary_scores_decode(*args: Any, **options: Any) -> Steps:
    options["num_sms"] = multiprocessors(args[0].device)
    launch = partial(sparse_indexer_scores.decode_summary_scores, *args, **options)
    return Steps(launch, lambda result: (result[0], DecodeMetadata(*result[1])))


@Staged
def paged_mqa_logits(*args: Any, **options: Any) -> Steps:
    return Steps(partial(sparse_indexer_scores.paged_mqa_logits_sm90, *args, **options))


@Staged
def topk_regions(*args: Any, **options: Any) -> Steps:
    return Steps(partial(sparse_indexer.select_regions, *args, **options))


@Staged
def summary_select_prefill(
    query: Tensor, weights: Tensor, mean: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, *sizes: int
) -> Steps:
    """For one group. vLLM repacks the summaries, then scores and selects a chunk of rows at a time."""
    regions, topk = sizes
    chunks = prefill_indexer_metadata.prepare_prefill_indexer(
        *rows_of(starts, lengths, len(query)), regions, topk, multiprocessors(query.device)
    )
    rows = [len(chunk.current) for chunk in chunks]
    pieces = list(zip(chunks, query.split(rows), weights[:, 0].split(rows), strict=True))

    def launch() -> list[Tensor]:
        packed, _ = sparse_indexer.pack_summary_pages(mean, table, regions)
        return [
            sparse_indexer.select_regions(
                sparse_indexer_scores.paged_mqa_logits_sm90(
                    q, packed, w, chunk.block_table, chunk.lengths, regions
                ),
                chunk.current,
                topk,
                topk_lengths=chunk.topk_lengths,
            )
            for chunk, q, w in pieces
        ]

    return Steps(launch, torch.cat)


def rows_of(starts: Tensor, lengths: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's request and position."""
    request = owners(starts, rows)
    return request, torch.arange(rows, device=starts.device) + (lengths - starts[1:])[request]


def ring_object(rows: Tensor | None, bases: Tensor | None, capacity: int | None) -> SimpleNamespace:
    """What vLLM's functions use of a `Step5CSATailRing`."""
    step = SimpleNamespace(base=bases)
    return SimpleNamespace(rows=rows, capacity=capacity, metadata=lambda: step)
