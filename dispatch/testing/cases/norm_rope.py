"""Cases of `indexer_norm_rope`."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...arguments import BF16, FP16, FP32, INT32, INT64
from ...ops.step5 import CHANNELS
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, padded, pooled, sliced, stepped, unaligned
from ._shared import scattered, vector
from ._summary_state import logits, state_of

PARAMETERS = "weights", "q_weight", "k_weight", "k_bias", "cos_sin_cache"
TABLE_ROWS = 96


def norm_rope(
    draw: Draw,
    *,
    positions: Sequence[int] = (15, 0, 95, 42, 7),
    groups: int = 1,
    heads: int = 4,
    rotated: int = 32,
    dtype: torch.dtype = BF16,
    in_fp32: Collection[str] = (),
    scale: float = 1,
    gain: float = 0.3,
    key_centre: float = 0.5,
    eps: float = 1e-5,
    zero_centered: bool = True,
    native_rope: bool = False,
    signs_only: bool = False,
    updated: int | None = None,
    capacity: int = 12,
    spread: float = 0,
    **settings: Any,
) -> Arguments:
    """With `signs_only`, each vector is half +1 and half -1, so that no sum rounds and its norm is 1."""
    tokens, angles = len(positions), draw.uniform(0, 7, TABLE_ROWS, rotated // 2)
    vectors = draw.normal(tokens, groups * heads + 1, CHANNELS, scale=scale)
    vectors[:, -1] += key_centre * scale
    if signs_only:
        vectors = vectors.argsort() % 2 * 2.0 - 1
    values = {
        "query": vectors[:, :-1].flatten(1),
        "key": vectors[:, -1],
        "weights": draw.normal(tokens, groups * heads),
        "q_weight": draw.normal(CHANNELS, scale=gain),
        "k_weight": draw.normal(CHANNELS, scale=gain) + 1,
        "k_bias": draw.normal(CHANNELS, scale=gain),
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1),
    }
    call = {name: value.to(FP32 if name in in_fp32 else dtype) for name, value in values.items()} | {
        "positions": vector([*positions, 3], INT64),
        "eps": eps,
        "zero_centered": zero_centered,
        "native_rope": native_rope,
        "num_groups": groups,
    }
    if updated is None:
        return call
    owners, places = torch.arange(updated + 1), vector([*positions[:updated], 7], INT64)
    state = state_of(draw, owners, places, capacity=capacity, spread=spread, **settings)
    return call | {
        "decode_cache": state.mean,
        "decode_ring": state.ring,
        "decode_z": logits(draw, updated + 1, spread).to(dtype),
        "decode_slots": state.slots[:-1],
        "decode_ring_base": state.bases,
        "decode_ring_capacity": capacity,
    }


add = case_table({"indexer_norm_rope": norm_rope})
INPUTS = "query", "key", "weights", "cos_sin_cache"
CLOSING: dict[str, Any] = {"positions": [7, 23, 95, 15, 12, 63], "updated": 6}
UNROUNDED: dict[str, Any] = {"signs_only": True, "eps": 0.0, "exact": True, "positions": range(9)}

add("one-token", positions=[9])
add("no-tokens", positions=[])
add("four-groups", groups=4, native_rope=True)
add("three-heads-odd-rotation", groups=3, heads=3, rotated=6, zero_centered=False)
add("two-heads-fp16", groups=2, heads=2, rotated=96, dtype=FP16, native_rope=True)
add("one-head-one-pair", heads=1, rotated=2, dtype=FP16, in_fp32=["q_weight"], zero_centered=False)
add("ten-heads-all-rotated", heads=10, rotated=256, in_fp32=PARAMETERS)
add("eps-matters", scale=0.003)
add("zero-vectors", scale=0)
add("key-far-from-zero", key_centre=60)
add("small-weights", gain=0.004)
add("saturating", gain=300)
add("every-rounding", **UNROUNDED)
add("every-native-rounding", groups=4, native_rope=True, **UNROUNDED)
add("out-of-range-positions", positions=[TABLE_ROWS, -1, 2**40, 5], in_range=False)
add("slices-of-one-product", layouts=dict.fromkeys(INPUTS, padded))
add("far-rows", layouts=dict.fromkeys(["query", "key", "cos_sin_cache"], far_apart))

add("fused-every-phase", positions=range(8, 17), updated=9)
add("fused-fp16", dtype=FP16, groups=2, per_page=3, **CLOSING)
add("fused-smallest-ring", positions=[7, 14, 15, 22, 47], updated=5, capacity=7)
add("fused-first-tokens-only", positions=[7, 2, 15, 15, 7, 1], updated=3)
add("fused-no-slots", updated=0)
add("fused-padding", positions=[7] * 3 + [2] * 3, updated=6, padding=True)
add("fused-divisor-floor", spread=70, **CLOSING)
add("fused-saturating", gain=300, key_scale=600, **CLOSING)
add("fused-out-of-range", positions=[7, 15, 23, 3, -1, -6, 2**40 + 7], updated=7, stray=True, in_range=False)
add(
    "fused-pooled-cache",
    layouts={"decode_cache": pooled, "decode_z": padded},
    index_layout=stepped,
    **CLOSING,
)
add("fused-far-pages", layouts=dict.fromkeys(["decode_cache", "decode_ring"], far_apart), **CLOSING)
add(
    "fused-unaligned",
    layouts=dict.fromkeys([*INPUTS, *PARAMETERS, "decode_z", "decode_ring"], sliced)
    | {"decode_cache": unaligned},
    index_dtype=INT32,
    index_layout=unaligned,
    **CLOSING,
)
add("1000-tokens", positions=scattered(1000, 95), size=Size.MEDIUM)
add("serving-256-steps", positions=scattered(256, 95), updated=256, capacity=48, size=Size.PRODUCTION)
add("serving-2k-tokens", positions=scattered(2049, 95), groups=4, native_rope=True, size=Size.PRODUCTION)
