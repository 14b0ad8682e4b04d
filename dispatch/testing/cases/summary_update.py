"""Cases of `summary_update`."""

from collections.abc import Sequence
from typing import Any

import torch

from ...arguments import BF16, INT32, INT64
from ...ops.step5 import CHANNELS
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, padded, permuted, pooled, sliced, stepped, unaligned
from ._shared import ODD_METADATA, scattered, starts_of, vector
from ._summary_state import logits, state_of


def update(
    draw: Draw,
    *,
    chunks: Sequence[tuple[int, int]],
    capacity: int = 12,
    spread: float = 0,
    key_scale: float = 1,
    unowned: int = 0,
    missing: int = 0,
    flat_logits: bool = False,
    **settings: Any,
) -> Arguments:
    """A chunk is a first position and a length. Rows are added past the last request, or cut from it."""
    spans = [torch.arange(first, first + count) for first, count in [*chunks, (0, unowned + 1)]]
    owners = torch.arange(len(spans)).repeat_interleave(vector(map(len, spans), INT64))
    state = state_of(
        draw, owners, torch.cat(spans), capacity=capacity, spread=spread, key_scale=key_scale, **settings
    )
    rows = len(owners) - 1 - missing
    z = torch.zeros(rows, CHANNELS) if flat_logits else logits(draw, rows, spread)
    return {
        "key": draw.normal(rows, 1, CHANNELS, dtype=BF16, scale=key_scale),
        "z": z[:, None].to(BF16),
        "slots": state.slots,
        "query_start_loc": starts_of([count for _, count in chunks]),
        "seq_lens": vector([*map(sum, chunks), 5]),
        "ring_base": state.bases,
        "mean": state.mean,
        "ring": state.ring,
        "capacity": capacity,
    }


def steps(requests: int, tokens: int) -> list[tuple[int, int]]:
    return [(1000 * request + request % 8, tokens) for request in range(requests)]


add = case_table({"summary_update": update})
RAGGED = [(5, 21), (40, 0), (15, 1), (2, 3)]

for tokens in 1, 2, 7:
    add(f"steps-of-{tokens}", chunks=steps(8, tokens), capacity=7 + tokens)
for capacity in 8, 13, 48:
    add(f"ring-of-{capacity}", chunks=[(3, 61), (16, 9)], capacity=capacity)
for per_page in 1, 3, 8:
    add(f"{per_page}-summaries-a-page", chunks=RAGGED, per_page=per_page)
add("whole-regions", chunks=[(0, 16), (8, 8), (2**20 - 8, 8)])
add("empty-requests", chunks=[(0, 0)] * 17 + [(7, 17), (3, 0), (9, 0), (1, 16), (8, 0)])
add("long-chunk-among-steps", chunks=[(6, 1), (1, 40), *steps(6, 1)], capacity=48)
add("padding-requests", chunks=[(5, 12)] * 4, padding=True)
add("rows-past-the-last-request", chunks=[(5, 9)], unowned=17)
add("no-requests", chunks=[], unowned=9)
add("no-rows", chunks=[(7, 0), (0, 0)])
add("divisor-floor", chunks=RAGGED, spread=70)
add("large-logits", chunks=RAGGED, spread=300)
add("saturating", chunks=RAGGED, key_scale=600)
add("subnormal-summaries", chunks=RAGGED, key_scale=2**-8)
add("bf16-rounding", chunks=[(0, 32)], flat_logits=True, exact=True)
add("out-of-range-state", chunks=[(5, 12)] * 4, stray=True, in_range=False)
add("starts-past-the-rows", chunks=[(5, 4), (3, 30)], missing=11, in_range=False)
add("negative-positions", chunks=[(-11, 22)], in_range=False)
add("pooled-cache", chunks=RAGGED, layouts={"mean": pooled, "key": padded, "z": padded, "ring": padded})
add("unaligned", chunks=RAGGED, layouts={"mean": unaligned, "key": sliced, "z": sliced, "ring": sliced})
add("strided-channels", chunks=RAGGED, layouts={"key": stepped, "z": permuted(2, 1, 0)}, **ODD_METADATA)
add("int32-metadata", chunks=RAGGED, index_dtype=INT32, index_layout=unaligned)
add("far-pages", chunks=[(13, 11)], layouts={"mean": far_apart, "key": far_apart, "ring": far_apart})
add("300-requests", chunks=list(enumerate(scattered(300, 20))), size=Size.MEDIUM)
add("serving-256x4", chunks=steps(256, 4), per_page=8, capacity=48, size=Size.PRODUCTION)
add("serving-8k-rows", chunks=[(70001, 6000), (0, 2000), *steps(192, 1)], capacity=48, size=Size.PRODUCTION)
