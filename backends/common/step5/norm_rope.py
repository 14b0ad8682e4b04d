"""Normalises and rotates the indexer's queries and keys. The first programs take keys, and the rest heads."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dispatch.ops import step5

from ..launch import AlignedView, KernelSettings, Launcher, View, follow_previous_kernel
from ..numbers import rounded, to_fp8
from .state import (
    CHANNELS,
    LARGEST_RING,
    LAST,
    Ring,
    Summaries,
    load_entry,
    ring_place,
    store_entry,
    store_summary,
    wrapped,
)

SCORED_HEADS = tl.constexpr(step5.SCORED_HEADS)


@dataclass(frozen=True)
class Settings(KernelSettings):
    groups: int
    heads: int
    """In each group."""
    rotated: int
    front: int
    """The power of two that covers the rotated channels."""
    zero_centered: bool
    native_rope: bool
    keys_at_once: int
    heads_at_once: int


class Angles(NamedTuple):
    table: View
    rows: Any
    positions: View


class Update(NamedTuple):
    summaries: Summaries
    ring: Ring
    z: View
    slots: View
    bases: View
    tokens: Any


@triton.jit
def _load(values: tl.tensor, mask: tl.tensor | None = None) -> tl.tensor:
    return tl.load(values, mask).to(tl.float32)


@triton.jit
def _channels(ROWS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """With a row for each vector, so that weights are loaded by the threads that use them."""
    return tl.arange(0, COUNT)[None, :].broadcast_to(ROWS, COUNT)


@triton.jit
def _partner(channel: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The channel that this one is rotated with. Reading it again beats moving it between threads."""
    HALF: tl.constexpr = S.rotated // 2
    return channel + tl.where(channel < HALF, HALF, -HALF)


@triton.jit
def _load_angles(angles: Angles, token: tl.tensor, channel: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The position, then its cosines and sines. Those of a position outside the table are zeros."""
    HALF: tl.constexpr = S.rotated // 2
    position = tl.load(angles.positions.ptr + token * angles.positions.strides[0]).to(tl.int64)
    cosines = (
        angles.table.ptr + position * angles.table.strides[0] + (channel - tl.where(channel < HALF, 0, HALF))
    )
    mask = (position >= 0) & (position < angles.rows) & (channel < S.rotated)
    return position, tl.load(cosines, mask, other=0.0), tl.load(cosines + HALF, mask, other=0.0)


@triton.jit
def _rotate(
    own: tl.tensor, partner: tl.tensor, cos: tl.tensor, sin: tl.tensor, channel: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    PRODUCT: tl.constexpr = own.dtype if S.native_rope else tl.float32
    straight = rounded(own.to(tl.float32) * cos.to(tl.float32), PRODUCT)
    across = rounded(partner.to(tl.float32) * sin.to(tl.float32), PRODUCT)
    rotated = tl.where(channel < S.rotated // 2, straight - across, straight + across)
    return tl.where(channel < S.rotated, rotated.to(own.dtype), own)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / CHANNELS) + eps)


@triton.jit
def _weigh_head(unit: tl.tensor, weight: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.zero_centered:
        return (unit * (weight.to(tl.float32) + 1)).to(DTYPE)
    else:
        return (rounded(unit, weight.dtype) * weight.to(tl.float32)).to(DTYPE)


@triton.jit
def _queries(
    program: tl.tensor,
    query: View,
    weights: View,
    q_weight: View,
    angles: Angles,
    q: View,
    w: View,
    tokens: tl.tensor,
    eps: tl.tensor,
    S: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = query.ptr.dtype.element_ty
    WIDTH: tl.constexpr = S.groups * S.heads
    # Rows past the end repeat the last one, which spares every mask.
    row = tl.minimum(program * S.heads_at_once + tl.arange(0, S.heads_at_once)[:, None], tokens * WIDTH - 1)
    token, column = row.to(tl.uint32) // WIDTH, row.to(tl.uint32) % WIDTH
    group, head = column // S.heads, column % S.heads
    channel, front = _channels(S.heads_at_once, CHANNELS), _channels(S.heads_at_once, S.front)
    partner, turned = _partner(front, S), front < S.rotated

    vectors = query.ptr + token * query.strides[0] + column * CHANNELS
    x, weight = _load(vectors + channel), tl.load(q_weight.ptr + channel)
    own, own_weight = _load(vectors + front), tl.load(q_weight.ptr + front)
    other, other_weight = _load(vectors + partner, turned), tl.load(q_weight.ptr + partner, turned)
    head_weight = _load(weights.ptr + token * weights.strides[0] + column)
    _, cos, sin = _load_angles(angles, token, front, S)

    scale = _inverse_rms(x, eps)
    outputs = q.ptr + token * q.strides[0] + group * q.strides[1] + head * CHANNELS
    tl.store(outputs + channel, to_fp8(_weigh_head(x * scale, weight, DTYPE, S)), channel >= S.front)
    head_weights = w.ptr + token * w.strides[0] + group * w.strides[1] + head
    tl.store(head_weights, head_weight * S.heads**-0.5)
    for step in tl.static_range(S.heads, SCORED_HEADS, S.heads):
        tl.store(outputs + step * CHANNELS + channel, to_fp8(tl.zeros_like(x)), head + step < SCORED_HEADS)
        tl.store(head_weights + step, 0.0, head + step < SCORED_HEADS)
    own, other = (
        _weigh_head(own * scale, own_weight, DTYPE, S),
        _weigh_head(other * scale, other_weight, DTYPE, S),
    )
    tl.store(outputs + front, to_fp8(_rotate(own, other, cos, sin, front, S)))


@triton.jit
def _load_key(
    key: tl.tensor, k_weight: View, k_bias: View, channel: tl.tensor, mask: tl.tensor | None
) -> tl.tuple:
    return (
        tl.load(key + channel, mask),
        tl.load(k_weight.ptr + channel, mask),
        tl.load(k_bias.ptr + channel, mask),
    )


@triton.jit
def _weigh_key(loaded: tl.tuple, centre: tl.tensor, scale: tl.tensor) -> tl.tensor:
    x, weight, bias = loaded
    return ((x.to(tl.float32) - centre) * scale * weight.to(tl.float32) + bias.to(tl.float32)).to(x.dtype)


@triton.jit
def _keys(
    program: tl.tensor,
    key: View,
    k_weight: View,
    k_bias: View,
    angles: Angles,
    k: View,
    update: Update | None,
    tokens: tl.tensor,
    eps: tl.tensor,
    S: tl.constexpr,
) -> None:
    row = program * S.keys_at_once + tl.arange(0, S.keys_at_once)[:, None]
    token, channel = tl.minimum(row, tokens - 1), _channels(S.keys_at_once, CHANNELS)
    vectors = key.ptr + token * key.strides[0]
    own = _load_key(vectors, k_weight, k_bias, channel, None)
    other = _load_key(vectors, k_weight, k_bias, _partner(channel, S), channel < S.rotated)
    if update is not None:
        slot = tl.load(update.slots.ptr + row * update.slots.strides[0], row < update.tokens, other=-1)
        base = tl.load(update.bases.ptr + row * update.bases.strides[0], row < update.tokens, other=-1)
        logits = tl.load(update.z.ptr + row * update.z.strides[0] + channel, row < update.tokens)
    position, cos, sin = _load_angles(angles, token, channel, S)
    if update is not None:
        ring, active, closes = update.ring, (slot >= 0) & (base >= 0), position & LAST == LAST
        place = ring_place(ring, position & ~LAST)
        entries: tl.tuple = ()
        for member in tl.static_range(LAST):
            entries += (load_entry(ring, base + wrapped(ring, place + member), active & closes),)

    x = own[0].to(tl.float32)
    centre = tl.sum(x, 1, keep_dims=True) * (1 / CHANNELS)
    scale = _inverse_rms(x - centre, eps)
    keys = _rotate(_weigh_key(own, centre, scale), _weigh_key(other, centre, scale), cos, sin, channel, S)
    tl.store(k.ptr + token * k.strides[0] + channel, keys)
    if update is not None:
        own_row = base + wrapped(ring, place + (position & LAST).to(tl.int32))
        store_entry(ring, own_row, keys, logits, active & ~closes)
        entries += ((keys, logits),)
        if program * S.keys_at_once < update.tokens:
            store_summary(update.summaries, slot, entries, active & closes)


@triton.jit
def _norm_rope(
    query: AlignedView,
    key: AlignedView,
    weights: View,
    q_weight: AlignedView,
    k_weight: AlignedView,
    k_bias: AlignedView,
    table: AlignedView,
    positions: View,
    q: AlignedView,
    k: AlignedView,
    w: View,
    mean: AlignedView,
    ring_view: AlignedView,
    z: AlignedView,
    slots: View,
    bases: View,
    tokens: tl.int32,
    table_rows: tl.int64,
    eps: tl.float32,
    updated: tl.int32,
    pages: tl.int64,
    per_page: tl.int32,
    ring_rows: tl.int64,
    capacity: tl.int32,
    S: tl.constexpr,
) -> None:
    follow_previous_kernel(S)
    program, key_programs = tl.program_id(0), tl.cdiv(tokens, S.keys_at_once)
    angles = Angles(table, table_rows, positions)
    if program >= key_programs:
        _queries(program - key_programs, query, weights, q_weight, angles, q, w, tokens, eps, S)
    elif mean is None:
        _keys(program, key, k_weight, k_bias, angles, k, None, tokens, eps, S)
    else:
        update = Update(
            Summaries(mean, pages, per_page), Ring(ring_view, ring_rows, capacity), z, slots, bases, updated
        )
        _keys(program, key, k_weight, k_bias, angles, k, update, tokens, eps, S)


@cache
def _launcher(
    groups: int, heads: int, rotated: int, zero_centered: bool, native_rope: bool, fused: bool
) -> Launcher[Settings]:
    # Pooling is long work for one warp, so a key that may need it gets all four.
    keys_at_once, heads_at_once = (1, 16) if fused else (4, 8)
    shape = groups, heads, rotated, triton.next_power_of_2(rotated)
    settings = Settings(*shape, zero_centered, native_rope, keys_at_once, heads_at_once)
    return Launcher(_norm_rope, settings, num_warps=4, enable_fp_fusion=False)


def indexer_norm_rope(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    k_bias: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    zero_centered: bool,
    native_rope: bool,
    *,
    num_groups: int,
    decode_cache: Tensor | None,
    decode_ring: Tensor,
    decode_z: Tensor,
    decode_slots: Tensor,
    decode_ring_base: Tensor,
    decode_ring_capacity: int,
    out: tuple[Tensor, Tensor, Tensor],
) -> None:
    (tokens, heads), (table_rows, rotated) = weights.shape, cos_sin_cache.shape
    launch = _launcher(
        num_groups, heads // num_groups, rotated, zero_centered, native_rope, decode_cache is not None
    )
    key_programs = -(-tokens // launch.settings.keys_at_once)
    programs = key_programs + -(-tokens * heads // launch.settings.heads_at_once)
    inputs = query, key, weights, q_weight, k_weight, k_bias, cos_sin_cache, positions
    state = decode_cache, decode_ring, decode_z, decode_slots, decode_ring_base
    sizes: tuple[int, ...] = (0,) * 5
    if decode_cache is not None:
        pages, per_page, _ = decode_cache.shape
        capacity = min(decode_ring_capacity, LARGEST_RING)
        sizes = decode_slots.shape[0], pages, per_page, decode_ring.shape[0], capacity
    launch((programs, 1, 1), (*inputs, *out, *state), tokens, table_rows, eps, *sizes)
