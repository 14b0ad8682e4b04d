"""Loads the prefill scorer's keys and queries, in the order that the matrix unit wants them."""

import triton
import triton.language as tl

from .. import fp8
from ..launch import View
from ..ptx import schedule_fence
from . import nvfp4
from .blocks import BLOCK, WIDTH, operand_order, page_address


@triton.jit
def load_keys(
    cache: View,
    pages: tl.tensor,
    entries: View,
    live_pages: tl.tensor,
    COUNT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """`COUNT` pages, each `[dimensions, tokens]`. The work goes stage by stage, so that the loads overlap."""
    token = tl.arange(0, BLOCK)
    ids: tl.tuple = ()
    loaded: tl.tuple = ()
    operands: tl.tuple = ()
    for slot in tl.static_range(COUNT):
        ids += (tl.load(entries.ptr + tl.minimum(slot, live_pages - 1) * entries.strides[0]),)
    for slot in tl.static_range(COUNT):
        page = page_address(cache, ids[slot], pages)
        if S.packed:
            loaded += (nvfp4.load_packed(nvfp4.addresses(page, token), 0, ""),)
        else:
            loaded += (tl.load((page + token * cache.strides[1])[:, None] + tl.arange(0, WIDTH)),)
    for slot in tl.static_range(COUNT):
        keys = loaded[slot]
        if S.packed:
            schedule_fence()
            keys = nvfp4.unpack(keys)
        if S.direct:  # The order that `as_operand` gives the queries' dimensions.
            keys = keys.reshape(BLOCK, 2, 4, 4, 4).permute(0, 1, 3, 2, 4).reshape(BLOCK, WIDTH)
        operands += (fp8.convert(keys, tl.float8e4nv if S.fp8_dot else tl.bfloat16).T,)
    return operands


@triton.jit
def load_queries(q: View, first: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    WARPS: tl.constexpr = S.tile // 16
    index = tl.arange(0, S.tile)
    if S.direct:  # A load gives a warp 8 rows in turn, and the matrix unit gives it 16.
        index = index // 8 % WARPS * 16 + index // (8 * WARPS) * 8 + index % 8
    vector = tl.minimum(first + index, end - 1).to(tl.uint32)
    at = q.ptr + (vector // S.heads) * q.strides[0] + (vector % S.heads) * q.strides[1]
    if S.direct:
        words = at.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 16)
        return tl.join(tl.load(words), tl.load(words + 16))
    else:
        return tl.load(at[:, None] + tl.arange(0, WIDTH))


@triton.jit
def as_operand(loaded: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.direct:
        words = loaded.reshape(S.tile, 4, 4, 2).permute(0, 1, 3, 2)
        queries = operand_order(nvfp4.words_to_fp8(words).reshape(S.tile, WIDTH))
        return queries.reshape(2, S.tile // 16, 8, WIDTH).permute(1, 0, 2, 3).reshape(S.tile, WIDTH)
    else:
        return fp8.convert(loaded, tl.float8e4nv if S.fp8_dot else tl.bfloat16)
