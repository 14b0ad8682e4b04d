"""Moves the state and the taps' weights between memory and tuples that hold a block of channels per entry."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import View
from .rows import Channels


class Slot(NamedTuple):
    """A request's part of the state, which is `[slots, window, channels]`."""

    index: Any
    live: Any
    remembers: Any
    """Whether its history is in the slot, and not zeros."""


@triton.jit
def _columns(tile: tl.tensor) -> tl.tuple:
    if tile.shape[1] == 1:
        return (tile.reshape(tile.shape[0]),)
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        return _columns(left) + _columns(right)


@triton.jit
def _tile(columns: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The inverse of `_columns`. The last column is repeated to make up the count."""
    if COUNT == 1:
        return columns[min(FIRST, len(columns) - 1)][:, None]
    else:
        halves = tl.join(_tile(columns, FIRST, COUNT // 2), _tile(columns, FIRST + COUNT // 2, COUNT // 2))
        return halves.permute(0, 2, 1).reshape(halves.shape[0], COUNT)


@triton.jit
def load_taps(weights: View, channels: Channels, S: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    if S.packed_taps:
        # Each thread loads all the weights of its runs of channels, so none need to change threads.
        PIECE: tl.constexpr = min(S.vector * (S.taps & -S.taps), 8)
        runs = channels.first + tl.arange(0, S.block // S.vector)[:, None] * S.vector
        mask = None if S.width % S.block == 0 else runs < (channels.stream + 1) * S.width
        columns: tl.tuple = ()
        for first in tl.static_range(0, S.vector * S.taps, PIECE):
            cells = weights.ptr + (runs * S.taps + (first + tl.arange(0, PIECE)))
            columns += _columns(tl.load(tl.multiple_of(cells, (2 * PIECE, 2 * PIECE)), mask))
        for tap in tl.static_range(S.taps):
            taps += (_tile(columns[tap :: S.taps], 0, S.vector).reshape(S.block),)
    else:
        for tap in tl.static_range(S.taps):
            cells = weights.ptr + channels.in_row * weights.strides[0] + tap * weights.strides[1]
            taps += (tl.load(cells, channels.mask),)
    return taps


@triton.jit
def _cells(state: View, slot: Slot, entries: tl.tensor, channels: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The compiler lays threads along the axis whose stride it knows to be 1."""
    across = channels if S.innermost == "channels" else channels * state.strides[2]
    along = entries if S.innermost == "entries" else entries * state.strides[1]
    return state.ptr + slot.index * state.strides[0] + across + along


@triton.jit
def load_history(
    state: View, slot: Slot, channels: Channels, first: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """`S.history` entries: `count` of the state from `first` on, then zeros."""
    history: tl.tuple = ()
    if S.innermost == "entries" and S.history > 0:
        entries = tl.arange(0, triton.next_power_of_2(S.history))[None, :]
        mask = channels.mask[:, None] & (slot.remembers & (entries < count))
        tile = tl.load(_cells(state, slot, first + entries, channels.in_row[:, None], S), mask, other=0.0)
        history = _columns(tile)[: S.history]
    else:
        cells = _cells(state, slot, first, channels.in_row, S)
        for entry in tl.static_range(S.history):
            history += (tl.load(cells, channels.mask & (slot.remembers & (entry < count)), other=0.0),)
            cells += state.strides[1]
    return history


@triton.jit
def store_state(
    state: View, slot: Slot, channels: Channels, new: tl.tuple, count: tl.tensor, S: tl.constexpr
) -> None:
    """Store the first `count` entries of `new`. No other program may read these channels of the slot."""
    tl.debug_barrier()  # Another thread may still have to load what this one overwrites.
    if S.innermost == "entries" and len(new) > 0:
        entries = tl.arange(0, triton.next_power_of_2(len(new)))[None, :]
        mask = channels.mask[:, None] & (slot.live & (entries < count))
        tl.store(
            _cells(state, slot, entries, channels.in_row[:, None], S), _tile(new, 0, entries.shape[1]), mask
        )
    else:
        cells = _cells(state, slot, 0, channels.in_row, S)
        for entry in tl.static_range(len(new)):
            tl.store(cells, new[entry], channels.mask & (slot.live & (entry < count)))
            cells += state.strides[1]
