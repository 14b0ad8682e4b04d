"""Pools the regions that a ragged batch closes, and keeps each request's latest tokens in its ring.

Only a request's first region can need the ring. So the program that pools it also writes the 8 ring rows
that it reads, and nothing races. Other programs write the rest of the ring, or pool a later region.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel
from ..numbers import bounded
from ..search import find_request, search_rounds
from .state import (
    CHANNELS,
    LARGEST_RING,
    LAST,
    REGION,
    Ring,
    Summaries,
    load_entry,
    ring_place,
    store_entry,
    store_summary,
    wrapped,
)


@dataclass(frozen=True)
class Settings(KernelSettings):
    adjacent_channels: bool


class Tokens(NamedTuple):
    key: View
    z: View
    slots: View
    bases: View


class Request(NamedTuple):
    """Its rows, as far as they exist."""

    start: Any
    end: Any
    newest: Any
    """The position of row `end - 1`."""
    kept_from: Any
    """The first row that the ring keeps."""


@triton.jit
def _load_request(starts: View, seq_lens: View, request: tl.tensor, rows: tl.tensor, ring: Ring) -> Request:
    start = tl.load(starts.ptr + request * starts.strides[0])
    end = tl.load(starts.ptr + (request + 1) * starts.strides[0]).to(tl.int64)
    length = tl.load(seq_lens.ptr + request * seq_lens.strides[0])
    start, last = bounded(start, rows), bounded(end, rows)
    return Request(
        start, last, length - (end - last) - 1, tl.maximum(bounded(end - ring.capacity, rows), start)
    )


@triton.jit
def _region_start(request: Request, row: tl.tensor) -> tl.tensor:
    """The row that the region round `row` would begin in, were all of it in this call."""
    return row - (request.newest.to(tl.int32) - (request.end - 1 - row) & LAST)


@triton.jit
def _load_addresses(tokens: Tokens, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A token's slot and ring base, and whether it is active."""
    slot = tl.load(tokens.slots.ptr + row * tokens.slots.strides[0], mask, other=-1)
    base = tl.load(tokens.bases.ptr + row * tokens.bases.strides[0], mask, other=-1)
    return slot, base, (slot >= 0) & (base >= 0)


@triton.jit
def _load_vector(vectors: View, row: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, CHANNELS) * (1 if S.adjacent_channels else vectors.strides[2])
    return tl.load(vectors.ptr + row * vectors.strides[0] + channel, mask, other=0.0)


@triton.jit
def _load_token(tokens: Tokens, row: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return _load_vector(tokens.key, row, mask, S), _load_vector(tokens.z, row, mask, S)


@triton.jit
def _pool_later_region(
    request: Request, row: tl.tensor, tokens: Tokens, summaries: Summaries, S: tl.constexpr
) -> None:
    """Pool the region round `row`, if the request closes it and it is not the first."""
    first = _region_start(request, row)
    if (first > request.start) & (first + LAST < request.end):
        slot, _, active = _load_addresses(tokens, first + LAST, True)
        entries: tl.tuple = ()
        for member in tl.static_range(REGION):
            entries += (_load_token(tokens, first + member, True, S),)
        store_summary(summaries, slot, entries, active)


@triton.jit
def _pool_first_region(
    first: tl.tensor,
    start: tl.tensor,
    place: tl.tensor,
    tokens: Tokens,
    ring: Ring,
    summaries: Summaries,
    S: tl.constexpr,
) -> None:
    """The region begins in row `first`, and at `place` in the ring, which holds its rows before `start`."""
    slot, base, active = _load_addresses(tokens, first + LAST, True)
    entries: tl.tuple = ()
    for member in tl.static_range(LAST):
        fresh = first + member >= start
        key, logits = _load_token(tokens, first + member, fresh, S)
        kept_key, kept_logits = load_entry(ring, base + wrapped(ring, place + member), ~fresh)
        entries += ((tl.where(fresh, key, kept_key), tl.where(fresh, logits, kept_logits)),)
    entries += (_load_token(tokens, first + LAST, True, S),)
    store_summary(summaries, slot, entries, active)


@triton.jit
def _update_ring(
    request: Request,
    share: tl.tensor,
    shares: tl.tensor,
    tokens: Tokens,
    ring: Ring,
    summaries: Summaries,
    S: tl.constexpr,
) -> None:
    """Write every `shares`-th run of 8 ring rows, counted from the request's first region."""
    first = _region_start(request, request.start)
    reach = request.end - first
    place, newest = ring_place(ring, request.newest - (reach - 1)), (reach - 1) % ring.capacity
    if (share == 0) & (reach >= REGION):
        _pool_first_region(first, request.start, place, tokens, ring, summaries, S)
        tl.debug_barrier()
    for run in range(share * REGION, tl.minimum(reach, ring.capacity), shares * REGION):
        offset = run + tl.arange(0, REGION)[:, None]
        row = request.end - 1 - wrapped(ring, newest - offset + ring.capacity)
        kept = (offset < ring.capacity) & (row >= request.kept_from)
        _, base, active = _load_addresses(tokens, row, kept)
        key, logits = _load_token(tokens, row, kept, S)
        store_entry(ring, base + wrapped(ring, place + offset), key, logits, active)


@triton.jit
def _update(
    key: AlignedView,
    z: AlignedView,
    slots: View,
    starts: View,
    seq_lens: View,
    ring_base: View,
    mean: AlignedView,
    ring_view: AlignedView,
    rows: tl.int32,
    requests: tl.int32,
    rounds: tl.int32,
    shares: tl.int32,
    pages: tl.int64,
    per_page: tl.int32,
    ring_rows: tl.int64,
    capacity: tl.int32,
    S: tl.constexpr,
) -> None:
    follow_previous_kernel(S)
    tokens, summaries = Tokens(key, z, slots, ring_base), Summaries(mean, pages, per_page)
    ring, program = Ring(ring_view, ring_rows, capacity), tl.program_id(0)
    if program < requests * shares:
        request = _load_request(starts, seq_lens, program % requests, rows, ring)
        _update_ring(request, program // requests, shares, tokens, ring, summaries, S)
    else:
        # A region that lies wholly in the call has exactly one row that is a multiple of 8.
        row = (program - requests * shares) * REGION
        owner = find_request(starts, requests, rounds, row)
        _pool_later_region(_load_request(starts, seq_lens, owner, rows, ring), row, tokens, summaries, S)


@cache
def _launcher(adjacent_channels: bool) -> Launcher[Settings]:
    # Given a register limit, the assembler asks for all of a region's rows at once.
    options = {"num_warps": 4, "num_stages": 1, "maxnreg": 64, "enable_fp_fusion": False}
    return Launcher(_update, Settings(adjacent_channels), **options)


def summary_update(
    key: Tensor,
    z: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    ring_base: Tensor,
    mean: Tensor,
    ring: Tensor,
    capacity: int,
) -> None:
    rows, requests, region = key.shape[0], query_start_loc.shape[0] - 1, REGION.value
    pages, per_page, _ = mean.shape
    shares = min(-(-capacity // region), -(-rows // (2 * (requests or 1))))
    _launcher(key.stride()[2] == z.stride()[2] == 1)(
        (requests and requests * shares + -(-rows // region), 1, 1),
        (key, z, slots, query_start_loc, seq_lens, ring_base, mean, ring),
        rows,
        requests,
        search_rounds(requests),
        shares,
        pages,
        per_page,
        ring.shape[0],
        min(capacity, LARGEST_RING),
    )
