from types import SimpleNamespace
from typing import Any

import torch
from dispatch_backends.common.launch import multiprocessors
from peers.step5 import ring_object, rows_of
from torch import Tensor
from vllm.models.step5.nvidia.ops.prefill_indexer_metadata import prepare_prefill_indexer
from vllm.models.step5.nvidia.ops.sparse_indexer import pack_summary_pages
from vllm.models.step5.nvidia.ops.summary_update import build_prefill_groups, update_prefill

from dispatch.arguments import FP8, UINT8
from dispatch.bench.workloads._tensors import even_starts, normal, shuffled_pages
from dispatch.bench.workloads.step5 import (
    GROUP_HEADS,
    PAGE_REGIONS,
    PAGE_TOKENS,
    RING_CAPACITY,
    ROTATED,
    TOPK,
)
from dispatch.ops.step5 import CHANNELS, REGION_TOKENS

from . import Layer, Step


def layer(step: Step) -> Layer:
    table, _, pages = shuffled_pages(step.decodes + 1, step.context, PAGE_TOKENS)
    starts, lengths, regions = step.starts(), step.lengths(), step.context // REGION_TOKENS
    request, positions = rows_of(starts, lengths, step.tokens)
    slots = table[request, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    bases, sms = request * RING_CAPACITY, multiprocessors(table.device)
    mean = normal(pages, PAGE_REGIONS, CHANNELS, dtype=FP8).view(UINT8)
    ring = normal(len(table) * RING_CAPACITY, 2 * CHANNELS)
    state = mean, ring, RING_CAPACITY
    query, key, z = normal(step.tokens, (GROUP_HEADS + 2) * CHANNELS).split(
        [GROUP_HEADS * CHANNELS, CHANNELS, CHANNELS], 1
    )
    projected = (
        query,
        key,
        normal(step.tokens, GROUP_HEADS),
        *normal(3, CHANNELS),
        normal(step.context, ROTATED),
    )
    old, new = slice(step.decode_tokens), slice(step.decode_tokens, None)

    fused: dict[str, Any] = {}
    if step.query_len == 1 and not step.chunk:
        objects = {
            "decode_cache": SimpleNamespace(mean=mean),
            "decode_ring": ring_object(ring, bases, RING_CAPACITY),
        }
        fused = objects | {"decode_z": z, "decode_slots": slots}
    owners = torch.zeros_like(request[new])
    groups = build_prefill_groups(slots[new], positions[new], owners, even_starts(1, step.chunk))
    ring_rows = (bases + positions % RING_CAPACITY).where(positions >= step.context - RING_CAPACITY, -1)[new]
    chunks = prepare_prefill_indexer(owners, positions[new], regions, TOPK, sms)

    def select(functions: Any, scores: Tensor, rows: Any) -> Tensor:
        return functions.select_regions(
            scores, rows.current, TOPK, topk_lengths=rows.topk_lengths, sort=False
        )

    def run(functions: Any) -> dict[str, Tensor]:
        q, k, w = functions.indexer_norm_rope(*projected, positions, 1e-5, True, **fused)
        outputs = {"queries": q, "keys": k, "weights": w, "summaries": mean.view(FP8), "ring": ring}
        if step.decodes:
            if not fused:
                functions.update_verify(
                    k[old], z[old, None], slots[old], starts[:-1], lengths[:-1], bases[old], *state
                )
            batch = q[old], w[old], mean, table[:-1], slots[old], lengths[:-1], regions
            scores, metadata = functions.decode_summary_scores(*batch, num_sms=sms, query_len=step.query_len)
            outputs["selected regions"] = select(functions, scores, metadata)
        if step.chunk:
            update_prefill(k[new], z[new, None], groups, positions[new], bases[new], ring_rows, *state)
            packed, _ = pack_summary_pages(mean, table[-1:], regions)
            rows = [len(chunk.current) for chunk in chunks]
            for place, (chunk, queries, weights) in enumerate(
                zip(chunks, q[new].split(rows), w[new, 0].split(rows), strict=True)
            ):
                scores = functions.paged_mqa_logits_sm90(
                    queries, packed, weights, chunk.block_table, chunk.lengths, regions
                )
                outputs[f"selected regions of chunk {place}"] = select(functions, scores, chunk)
        return outputs

    return run
