"""One Step5 indexer layer."""

import torch
from torch import Tensor

from ..arguments import BF16, FP32, UINT8
from ..ops.step5 import CHANNELS, REGION_TOKENS
from ._engine import MAX_SEQ_LEN, Engine, Step

GROUPS, HEADS = 4, 16
ROTATED = 32
PAGE_REGIONS = 8
RING_ROWS = 48
TOP_REGIONS = 512
CAPACITY = -(-MAX_SEQ_LEN // REGION_TOKENS)


def serve_step5(engine: Engine) -> None:
    call, pages = engine.call, engine.shuffled_pages(PAGE_REGIONS * REGION_TOKENS)
    table = pages.table
    mean = engine.zeros(table.numel(), PAGE_REGIONS, CHANNELS, dtype=UINT8)
    ring = engine.zeros(len(table) * RING_ROWS, 2 * CHANNELS, dtype=BF16)
    q_weight, k_weight, k_bias = engine.normal(3, CHANNELS, scale=0.1)
    layer = q_weight, k_weight + 1, k_bias, _rope_table().to(engine.device)

    def store(step: Step, k: Tensor, z: Tensor) -> None:
        places = pages.slots(step), step.starts, step.seq_lens, step.requests * RING_ROWS
        call("summary_update", k, z, *places, mean, ring, RING_ROWS)

    store(engine.prefix, *engine.normal(2, engine.prefix.tokens, 1, CHANNELS))
    for step in engine.steps():
        widths = [HEADS * CHANNELS, CHANNELS, CHANNELS, HEADS]
        query, key, z, weights = engine.normal(step.tokens, sum(widths)).split(widths, 1)
        inputs = query, key, weights, *layer, step.positions, 1e-5, True
        if step.phase == "prefill":
            q, k, w = call("indexer_norm_rope", *inputs, num_groups=GROUPS)
            store(step, k, z[:, None])
            call(
                "summary_select_prefill", q, w, mean, table, step.starts, step.seq_lens, CAPACITY, TOP_REGIONS
            )
            continue
        slots = pages.slots(step)
        q, _, w = call(
            "indexer_norm_rope",
            *inputs,
            num_groups=GROUPS,
            decode_cache=mean,
            decode_ring=ring,
            decode_z=z,
            decode_slots=slots,
            decode_ring_base=step.requests * RING_ROWS,
            decode_ring_capacity=RING_ROWS,
        )
        scores, metadata = call(
            "summary_scores_decode", q, w, mean, table, slots, step.seq_lens, CAPACITY, row_groups=GROUPS
        )
        call("topk_regions", scores, metadata.current, TOP_REGIONS)
        # The same scores, for an engine whose pages hold a scale for each summary.
        regions = step.seq_lens // REGION_TOKENS
        call("paged_mqa_logits", q, _with_unit_scales(mean), w.flatten(0, 1), table, regions, CAPACITY)


def _rope_table() -> Tensor:
    angles = torch.arange(MAX_SEQ_LEN)[:, None] * 1e7 ** -(torch.arange(0, ROTATED, 2) / ROTATED)
    return torch.cat([angles.cos(), angles.sin()], 1).to(BF16)


def _with_unit_scales(mean: Tensor) -> Tensor:
    scales = mean.new_ones(mean.shape[:2], dtype=FP32).view(UINT8)
    return torch.cat([mean.flatten(1), scales], 1).view(len(mean), PAGE_REGIONS, 1, -1)
