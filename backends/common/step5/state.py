"""The ring and the summaries. Both ways to update them pool here, so that they leave the same bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dispatch.ops import step5

from ..launch import View
from ..numbers import to_fp8

CHANNELS = tl.constexpr(step5.CHANNELS)
REGION = tl.constexpr(step5.REGION_TOKENS)
LAST = tl.constexpr(step5.REGION_TOKENS - 1)
LARGEST_RING = 2**30
"""It keeps places within 32 bits. A ring of this capacity would take a TiB."""


class Ring(NamedTuple):
    view: View
    rows: Any
    capacity: Any


class Summaries(NamedTuple):
    view: View
    pages: Any
    per_page: Any


@triton.jit
def ring_place(ring: Ring, position: tl.tensor) -> tl.tensor:
    place = (position % ring.capacity).to(tl.int32)
    return tl.where(place < 0, place + ring.capacity, place)


@triton.jit
def wrapped(ring: Ring, place: tl.tensor) -> tl.tensor:
    """Cheaper than `ring_place`, for a place that is less than a lap past the end."""
    return tl.where(place < ring.capacity, place, place - ring.capacity)


@triton.jit
def _entry(ring: Ring, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    keys = ring.view.ptr + row * ring.view.strides[0] + tl.arange(0, CHANNELS)
    return keys, mask & (row >= 0) & (row < ring.rows)


@triton.jit
def load_entry(ring: Ring, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A key and its logits. A row outside the ring reads as zeros."""
    keys, mask = _entry(ring, row, mask)
    return tl.load(keys, mask, other=0.0), tl.load(keys + CHANNELS, mask, other=0.0)


@triton.jit
def store_entry(ring: Ring, row: tl.tensor, key: tl.tensor, logits: tl.tensor, mask: tl.tensor) -> None:
    keys, mask = _entry(ring, row, mask)
    tl.store(keys, key.to(tl.bfloat16), mask)
    tl.store(keys + CHANNELS, logits.to(tl.bfloat16), mask)


@triton.jit
def store_summary(summaries: Summaries, slot: tl.tensor, entries: tl.tuple, mask: tl.tensor) -> None:
    """Pool a region's 8 entries. Compile without fused multiply-adds, which would differ by kernel."""
    largest = entries[0][1].to(tl.float32)
    for member in tl.static_range(1, REGION):
        largest = tl.maximum(largest, entries[member][1].to(tl.float32))
    largest = tl.max(largest, -1, keep_dims=True)
    total, weights = 0.0, 0.0
    for member in tl.static_range(REGION):
        weight = tl.exp(entries[member][1].to(tl.float32) - largest)
        total, weights = total + weight * entries[member][0].to(tl.float32), weights + weight
    pooled = to_fp8(tl.div_rn(total, tl.maximum(weights, 1e-20)).to(tl.bfloat16))

    region = slot // REGION
    page = region // summaries.per_page
    summary = (
        summaries.view.ptr
        + page * summaries.view.strides[0]
        + (region - page * summaries.per_page) * CHANNELS
    )
    tl.store(
        summary + tl.arange(0, CHANNELS), pooled.to(tl.uint8, bitcast=True), mask & (page < summaries.pages)
    )
