"""Stores MiniMax-M3 index keys in a paged cache, in the cache's format."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import minimax_m3

from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel
from ..numbers import to_fp8
from .blocks import BLOCK, WIDTH
from .nvfp4 import SCALES_START

GROUP = tl.constexpr(minimax_m3.NVFP4_GROUP)


@dataclass(frozen=True)
class Settings(KernelSettings):
    rows: int


@triton.jit
def _nvfp4_code(scaled: tl.tensor) -> tl.tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to the even code, under the sign bit."""
    size = tl.abs(scaled)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
    return code | scaled.to(tl.int32, bitcast=True) >> 28 & 8


@triton.jit
def _store_nvfp4(page: tl.tensor, token: tl.tensor, keys: tl.tensor, live: tl.tensor) -> None:
    ROWS: tl.constexpr = keys.shape[0]
    groups = keys.to(tl.float32).reshape(ROWS, WIDTH // GROUP, GROUP)
    scales = (tl.max(tl.abs(groups), 2) * (1 / 6)).to(tl.float8e4nv)
    inverse = tl.where(scales.to(tl.float32) == 0, 0.0, tl.div_rn(1.0, scales.to(tl.float32)))
    even, odd = tl.split(_nvfp4_code(groups * inverse[:, :, None]).reshape(ROWS, WIDTH // 2, 2))
    codes_at = tl.multiple_of(page + token * (WIDTH // 2), (4, 4)) + tl.arange(0, WIDTH // 2)
    tl.store(codes_at, (even | odd << 4).to(tl.uint8), live)
    scales_at = page + SCALES_START + token * (WIDTH // GROUP) + tl.arange(0, WIDTH // GROUP)
    tl.store(scales_at, scales.to(tl.uint8, bitcast=True), live)


@triton.jit
def _insert(
    index_k: AlignedView, cache: AlignedView, slots: View, rows: tl.int64, pages: tl.int64, S: tl.constexpr
) -> None:
    follow_previous_kernel(S)
    row = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)[:, None]
    keys = tl.load(index_k.ptr + row * index_k.strides[0] + tl.arange(0, WIDTH), row < rows)
    slot = tl.load(slots.ptr + row * slots.strides[0], row < rows, other=-1)
    live = (slot >= 0) & (slot // BLOCK < pages)
    page, token = cache.ptr + slot // BLOCK * cache.strides[0], slot % BLOCK
    if cache.ptr.dtype.element_ty == tl.uint8:
        _store_nvfp4(page, token, keys, live)
    else:
        if cache.ptr.dtype.element_ty != keys.dtype:
            keys = to_fp8(keys)
        tl.store(page + token * cache.strides[1] + tl.arange(0, WIDTH), keys, live)


_launch = Launcher(_insert, Settings(rows=8), num_warps=4)


def index_cache_insert(index_k: Tensor, index_cache: Tensor, slot_mapping: Tensor) -> None:
    rows = index_k.shape[0]
    programs = -(-rows // _launch.settings.rows)
    _launch((programs, 1, 1), (index_k, index_cache, slot_mapping), rows, index_cache.shape[0])
