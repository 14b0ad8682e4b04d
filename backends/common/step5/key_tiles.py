"""Finds and loads paged FP8 keys, a tile at a time. A run is a stretch of a tile that lies in one page."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import PAST_L1, THROUGH_L1, VECTOR_BYTES, KernelSettings, View
from ..ptx import LINE_BYTES, prefetch

TILE = tl.constexpr(64)
_SCALE_BYTES = tl.constexpr(step5.SCALE_BYTES)
_SCALES_PER_SECTOR = tl.constexpr(8)

PageLayout = tuple[int, int, int]
"""`page_keys`, `page_stride` and `alignment`."""


@dataclass(frozen=True)
class KeySettings(KernelSettings):
    page_keys: int
    page_stride: int
    alignment: int
    """Of every page, in bytes."""
    run: int
    width: int
    scaled: bool
    """A page's keys are followed by their fp32 scales."""
    shuffled: bool
    """Tiles are reordered on their way to Hopper's fp16 matrix unit. That changes no result."""


class Keys(NamedTuple):
    """The keys of one request. Those from `listed` on, and those of a page that does not exist, are zero."""

    cache: Any
    pages: Any
    entries: Any
    """The request's row of the block table."""
    entry_stride: Any
    listed: Any


def page_layout(cache: Tensor) -> PageLayout:
    stride = cache.stride()[0]
    return cache.shape[1], stride, math.gcd(cache.data_ptr(), stride, VECTOR_BYTES)


@triton.jit
def tile_count(keys: tl.tensor) -> tl.tensor:
    """At least 1, so that no program has to step over many empty requests."""
    return (tl.maximum(keys - 1, 0).to(tl.uint32) // TILE + 1).to(tl.int32)


@triton.jit
def request_keys(
    cache: View, pages: tl.tensor, table: View, request: tl.tensor, listed: tl.tensor, end_key: tl.tensor
) -> Keys:
    """The table has entries for `listed` keys, and no key from `end_key` on is needed."""
    entries, listed = table.ptr + request * table.strides[0], tl.minimum(listed, end_key)
    return Keys(cache.ptr.to(tl.pointer_type(tl.float8e4nv)), pages, entries, table.strides[1], listed)


@triton.jit
def page_of(keys: Keys, key: tl.tensor, S: tl.constexpr, CACHE: tl.constexpr = THROUGH_L1) -> tl.tensor:
    key = key.to(tl.uint32)
    entry = keys.entries + key // S.page_keys * keys.entry_stride
    return tl.load(entry, key < keys.listed.to(tl.uint32), other=-1, cache_modifier=CACHE)


@triton.jit
def load_tile(keys: Keys, page: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[TILE, width]`, from the page and the first key of each run."""
    RUNS: tl.constexpr = TILE // S.run
    runs, _, exists = _locate(keys, page, key, S)
    if S.shuffled:
        # The load takes one key from each run in turn, so that a thread needs few pages.
        starts = _spread(runs, S.run, 1) + tl.arange(0, TILE) // RUNS * S.width
        tile = _load_keys(starts, _spread(exists, S.run, 1), S)
        return tile.reshape(S.run, RUNS, S.width).permute(1, 0, 2).reshape(TILE, S.width)
    else:
        starts = _spread(runs, 1, S.run) + tl.arange(0, TILE) % S.run * S.width
        return _load_keys(starts, _spread(exists, 1, S.run), S)


@triton.jit
def load_scales(keys: Keys, page: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _, runs, exists = _locate(keys, page, key, S)
    at, mask = _spread(runs, 1, S.run) + tl.arange(0, TILE) % S.run * _SCALE_BYTES, _spread(exists, 1, S.run)
    if S.alignment >= _SCALE_BYTES:
        return tl.load(at.to(tl.pointer_type(tl.float32)), mask, other=0.0)
    else:
        byte = tl.arange(0, _SCALE_BYTES)
        parts = tl.load(at.to(tl.pointer_type(tl.uint8))[:, None] + byte, mask[:, None], other=0)
        return tl.sum(parts.to(tl.int32) << 8 * byte, 1).to(tl.float32, bitcast=True)


@triton.jit
def prefetch_keys(keys: Keys, first_key: tl.tensor, S: tl.constexpr) -> None:
    """Ask L2 for two tiles. It leaves nothing in L1, so it may come before the wait."""
    LINES: tl.constexpr = S.width // LINE_BYTES
    line = tl.arange(0, 2 * TILE * LINES)
    key = line // LINES + first_key
    start, scale, exists = _locate(keys, page_of(keys, key, S, PAST_L1), key, S)
    prefetch(start + line % LINES * LINE_BYTES, exists)
    if S.scaled:
        prefetch(scale, exists & (line % (_SCALES_PER_SECTOR * LINES) == 0))


@triton.jit
def _locate(keys: Keys, page: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The addresses of a key and of its scale, and whether their page exists."""
    page = page.to(tl.uint32 if page.dtype == tl.int32 else tl.uint64)
    start = keys.cache + page.to(tl.uint32).to(tl.int64) * S.page_stride
    place = (key.to(tl.uint32) % S.page_keys).to(tl.int32)
    scale = start + S.page_keys * S.width + place * _SCALE_BYTES
    return start + place * S.width, scale, page < keys.pages.to(tl.uint32)


@triton.jit
def _load_keys(starts: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    at = tl.multiple_of(starts[:, None] + tl.arange(0, S.width), (S.alignment, S.alignment))
    return tl.load(at, mask[:, None], other=0.0)


@triton.jit
def _spread(vector: tl.tensor, TIMES: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:
    """The vector `TIMES` over, with each entry `EACH` times in a row."""
    COUNT: tl.constexpr = vector.shape[0]
    return tl.broadcast_to(vector[None, :, None], (TIMES, COUNT, EACH)).reshape(TIMES * COUNT * EACH)
