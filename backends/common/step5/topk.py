"""The best regions of each row, with one program to a row.

When rows are few, an earlier launch shortlists the best of each part of a long row. Whether a row is long is
decided on the device, so the cost follows its candidates, and not the width of the scores.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..launch import KernelSettings, Launcher, View, follow_previous_kernel, multiprocessors
from ..numbers import bounded
from .tally import WORD_BITS
from .topk_search import THREADS, find_best, gather, scatter

PART = tl.constexpr(WORD_BITS.value * THREADS.value)
"""What a program reads in one step."""
LONG_ROW = tl.constexpr(4 * PART.value)
"""On an H100, a second launch costs about as much as four steps."""
MOST_PARTS = 16
"""With k = 512, their shortlists make one step."""
PARTS_PER_MULTIPROCESSOR = 2
"""More only add to the work of cutting each part down to k."""


@dataclass(frozen=True)
class Settings(KernelSettings):
    depth: int
    """The places of a tile that each thread holds."""


@triton.jit
def _parts(count: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where(count > LONG_ROW, tl.minimum(tl.cdiv(count, PART), most), 1)


@triton.jit
def _shortlist(
    scores: View, current: View, lists: View, width: tl.int32, k: tl.int32, S: tl.constexpr
) -> None:
    """A row of `lists` gets the scores, then the ids, of the k best of each part."""
    follow_previous_kernel(S)
    row, part = tl.program_id(0), tl.program_id(1)
    count = bounded(tl.load(current.ptr + row * current.strides[0]), width)
    parts = _parts(count, tl.num_programs(1))
    if (parts > 1) & (part < parts):
        length = tl.cdiv(count, parts * WORD_BITS) * WORD_BITS
        first = part * length
        listed = lists.ptr + row * lists.strides[0] + part * k
        listed_ids = (listed + tl.num_programs(1) * k).to(tl.pointer_type(tl.int32))
        own = scores.ptr + row * scores.strides[0] + first
        ids, best, ranks = find_best(own, tl.minimum(length, count - first), k, listed_ids, S.depth)
        scatter(listed, ranks, best, k)
        scatter(listed_ids, ranks, first + ids, k)


@triton.jit
def _topk(
    scores: View,
    current: View,
    out: View,
    lists: View,
    width: tl.int32,
    k: tl.int32,
    most_parts: tl.int32,
    S: tl.constexpr,
) -> None:
    follow_previous_kernel(S)
    row = tl.program_id(0)
    region = tl.load(current.ptr + row * current.strides[0])
    count, regions = bounded(region, width), out.ptr + row * out.strides[0]
    tl.store(regions + k, region)
    if count <= k:
        rank = tl.arange(0, S.depth * THREADS // 2)
        tl.store(regions + rank, tl.maximum(rank - (k - count), -1), rank < k)
    else:
        source, parts = scores.ptr + row * scores.strides[0], _parts(count, most_parts)
        listed = lists.ptr + row * lists.strides[0]
        if parts > 1:
            source, count = listed, parts * k
        ids, _, ranks = find_best(source, count, k, regions, S.depth)
        if parts > 1:
            ids = gather(listed + most_parts * k, ids, ranks < k).to(tl.int32, bitcast=True)
        scatter(regions, ranks, ids, k)


@cache
def _launchers(topk: int) -> tuple[Launcher[Settings], Launcher[Settings]]:
    depth, registers = (4, 64) if topk <= 2 * THREADS.value else (8, 128)
    options = {"num_warps": THREADS.value // 32, "num_stages": 1, "maxnreg": registers}
    return Launcher(_shortlist, Settings(depth), **options), Launcher(_topk, Settings(depth), **options)


def topk_regions(
    scores: Tensor, current: Tensor, topk: int, *, topk_lengths: Tensor | None, sort: bool, out: Tensor
) -> None:
    (rows, width), (shortlist, choose) = scores.shape, _launchers(topk)
    k, parts, lists, split_rows = min(topk, width), 1, scores, 0
    if rows and width > LONG_ROW.value:
        parts = max(1, min(MOST_PARTS, PARTS_PER_MULTIPROCESSOR * multiprocessors(scores.device) // rows))
    if parts > 1:
        lists, split_rows = scores.new_empty((rows, 2 * parts * k)), rows
    # With no rows to split this launches nothing, but a warm-up still reaches it.
    shortlist((split_rows, parts, 1), (scores, current, lists), width, k)
    choose((rows, 1, 1), (scores, current, out, lists), width, k, parts)
