"""Finds the request that a token, or a span of tokens, belongs to."""

import triton
import triton.language as tl

from .launch import View

PROBE_BITS = tl.constexpr(4)
PROBES = tl.constexpr(2**PROBE_BITS.value)


def search_rounds(entries: int) -> int:
    return -(-max(entries - 1, 0).bit_length() // PROBE_BITS.value)


@triton.jit
def find_requests(
    starts: View,
    entries: tl.tensor,
    rounds: tl.tensor,
    places: tl.tensor,
    span_bits: tl.tensor | None = None,
    ROWS: tl.constexpr = 1,
) -> tl.tensor:
    """For each place, the last of `entries` requests that begins at or before it, or else the first.

    Places are tokens. With `span_bits` they are spans of rows, of which each token has `ROWS`, and request r
    begins at span `(starts[r] * ROWS >> span_bits) + r`.
    Each round narrows the search 16-fold, because loads that wait for one another are what takes the time.
    """
    found = tl.zeros_like(places)
    for done in range(rounds):
        step_bits = (rounds - 1 - done) * PROBE_BITS
        probes = found[:, None] + (tl.arange(0, PROBES)[None, :] << step_bits)
        listed = (probes > found[:, None]) & (probes < entries)
        begins = tl.load(starts.ptr + probes * starts.strides[0], listed)
        if span_bits is not None:
            begins = (begins * ROWS >> span_bits) + probes
        found = tl.max(tl.where(listed & (begins <= places[:, None]), probes, found[:, None]), 1)
    return found


@triton.jit
def find_request(
    starts: View,
    entries: tl.tensor,
    rounds: tl.tensor,
    place: tl.tensor,
    span_bits: tl.tensor | None = None,
    ROWS: tl.constexpr = 1,
) -> tl.tensor:
    return find_requests(starts, entries, rounds, tl.full((1,), place, tl.int32), span_bits, ROWS).item()
