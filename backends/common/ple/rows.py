"""Which channels of which rows a program works on, and their loads and stores."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import KernelSettings, View
from ..ptx import prefetch

_PREFETCH_BITS = tl.constexpr(512)
"""The distance between prefetches."""


@dataclass(frozen=True)
class RowSettings(KernelSettings):
    """A row has `streams` streams, each of `width` channels."""

    streams: int
    width: int
    _: KW_ONLY
    block: int
    """The channels of a program."""
    vector: int
    """The adjacent channels of a thread."""


class Channels(NamedTuple):
    """A block of channels, all in one stream."""

    stream: Any
    in_stream: Any
    in_row: Any
    mask: Any
    first: Any
    """The block's first place in the row."""


class Row(NamedTuple):
    """One that does not exist reads as zeros and is never written."""

    index: Any
    exists: Any


class TokenMap(NamedTuple):
    indices: Any
    """Each token's row, or None if token t is row t."""
    rows: Any


@triton.jit
def channel_block(stream: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr) -> Channels:
    # Where the block is wider than the stream, short vectors leave whole registers past its end, and the
    # compiler drops their arithmetic.
    in_stream = first + tl.max_contiguous(tl.arange(0, BLOCK), S.vector)
    mask = tl.full((BLOCK,), True, tl.int1) if S.width % BLOCK == 0 else in_stream < S.width
    return Channels(stream, in_stream, stream * S.width + in_stream, mask, stream * S.width + first)


@triton.jit
def program_share(S: tl.constexpr) -> tuple[tl.tensor, Channels]:
    """This program's item of work and its channels. Neighbouring programs take neighbouring channels."""
    BLOCKS: tl.constexpr = (S.width + S.block - 1) // S.block
    program = tl.program_id(0)
    channels = channel_block(program // BLOCKS % S.streams, program % BLOCKS * S.block, S.block, S)
    return program // (BLOCKS * S.streams), channels


@triton.jit
def row_of(token_map: TokenMap, token: tl.tensor, wanted: tl.tensor) -> Row:
    if token_map.indices is None:
        return Row(token, wanted)
    else:
        index = tl.load(token_map.indices.ptr + token * token_map.indices.strides[0], wanted, other=-1)
        return Row(index, (index >= 0) & (index < token_map.rows))


@triton.jit
def load_row(rows: View, row: Row, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(rows.ptr + columns + row.index * rows.strides[0], mask & row.exists, other=0.0)


@triton.jit
def store_row(rows: View, row: Row, channels: Channels, values: tl.tensor) -> None:
    tl.store(rows.ptr + channels.in_row + row.index * rows.strides[0], values, channels.mask & row.exists)


@triton.jit
def prefetch_run(start: tl.tensor, COUNT: tl.constexpr, wanted: tl.tensor) -> None:
    STEP: tl.constexpr = _PREFETCH_BITS // start.dtype.element_ty.primitive_bitwidth
    offsets = tl.arange(0, triton.next_power_of_2((COUNT + STEP - 1) // STEP)) * STEP
    prefetch(start + offsets, (offsets < COUNT) & wanted)
