"""Cases of `index_cache_insert`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...arguments import BF16, FP8, INT32, INT64, UINT8
from ...ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, NVFP4_GROUP, NVFP4_TOKEN_BYTES
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, permuted, pooled, sliced, stepped, unaligned
from ._index_cache import FORMATS
from ._shared import HUGE, vector


def build(
    draw: Draw,
    *,
    cache: str,
    tokens: int = 19,
    pages: int = 3,
    keys: Callable[[Draw], Tensor] | None = None,
    slots: Sequence[int] | None = None,
) -> Arguments:
    """The cache starts as random bytes, so that a write of anything at all shows."""
    tokens = tokens if slots is None else len(slots)
    values = keys(draw) if keys else draw.normal(tokens, KEY_WIDTH) * draw.uniform(-4, 4, tokens, 1).exp2()
    values = values.reshape(-1, KEY_WIDTH)
    pages = max(pages, len(values) // BLOCK_TOKENS + 1)
    width = NVFP4_TOKEN_BYTES if cache == "nvfp4" else KEY_WIDTH * FORMATS[cache].itemsize
    # One slot more than there are keys: the vector may be longer than the batch.
    mapping = (
        draw.permutation(pages * BLOCK_TOKENS)[: len(values) + 1] if slots is None else vector(slots, INT64)
    )
    return {
        "index_k": values.to(BF16),
        "index_cache": draw.integers(0, 256, pages, BLOCK_TOKENS, width, dtype=UINT8).view(FORMATS[cache]),
        "slot_mapping": mapping,
    }


def _every_bf16(draw: Draw) -> Tensor:
    """In order, so that each group's scale suits its values; and shuffled, so that it does not."""
    values = torch.arange(-(2**15), 2**15).short().view(BF16).nan_to_num(0, math.inf, -math.inf)
    return torch.cat([values, values[draw.permutation(len(values))]])


def _code_ties(draw: Draw) -> Tensor:
    """Midpoints between codes, for each mantissa of the scale: multiplying and dividing round them apart."""
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    group = torch.cat([torch.tensor([6.0, -0.0]), midpoints, -midpoints])
    return torch.arange(1, 0x7F + 2).clamp(max=0x7E).byte().view(FP8).float()[:, None] * group


def _scale_ties(draw: Draw) -> Tensor:
    """Groups whose scale falls midway between two FP8 values."""
    scales = torch.arange(0x81).clamp(max=0x7E).byte().view(FP8).float()
    groups = draw.uniform(-1, 1, 0x80, NVFP4_GROUP)
    groups[:, 5] = -1
    return groups * 3 * (scales[1:] + scales[:-1])[:, None]


def _fp8_ties(draw: Draw) -> Tensor:
    values = torch.arange(0x81).clamp(max=0x7E).byte().view(FP8).float()
    midpoints = (values[1:] + values[:-1]) / 2
    return torch.stack([midpoints, -midpoints, midpoints * (1 + 2**-7), midpoints * (1 - 2**-7)])


def _large(draw: Draw) -> Tensor:
    values = draw.among([300, 448, 464, 480, 2688, 3000, 1e9, 3e38, math.inf, 1], 8, KEY_WIDTH)
    return values.clamp(max=torch.tensor([300, 480, 2688, 3000, 1e9, 3e38, math.inf, math.inf])[:, None]) * (
        draw.among([1, -1], 8, KEY_WIDTH)
    )


def _small(draw: Draw) -> Tensor:
    sizes = torch.tensor([0, 1e-39, 1e-9, 2**-10, 2**-9, 6 * 2**-10, 7 * 2**-10, 2**-5])
    return sizes[:, None] * draw.among([1, -1, 0.5, -0.5, 0.25, -0.0], 8, KEY_WIDTH)


def _one_nan_row(draw: Draw) -> Tensor:
    return draw.normal(5, KEY_WIDTH).index_fill(0, torch.tensor(2), math.nan)


add = case_table({"index_cache_insert": build})

for cache in FORMATS:
    add(cache, cache=cache)
    add(f"{cache}-one-token", cache=cache, tokens=1)
    add(f"{cache}-no-tokens", cache=cache, tokens=0)
    add(f"{cache}-page-edges", cache=cache, slots=[0, 127, 128, 383, 255, 256, 1, 382])
    add(f"{cache}-padding", cache=cache, slots=[-1, 130, -1, -128, 5, -129, -(2**40)])
    add(f"{cache}-only-padding", cache=cache, slots=[-1, -1])
    add(
        f"{cache}-out-of-range-slots",
        cache=cache,
        slots=[384, 7, 385, HUGE, 2**32 + 9, 2**62],
        in_range=False,
    )
    add(f"{cache}-repeated-slots", cache=cache, slots=[9, 8, 9, 10], in_range=False)
    add(f"{cache}-nan-row", cache=cache, keys=_one_nan_row)
    add(f"{cache}-saturating", cache=cache, keys=_large)
    add(f"{cache}-vanishing", cache=cache, keys=_small)
    add(f"{cache}-pooled", cache=cache, layouts={"index_cache": pooled, "index_k": sliced})
    add(f"{cache}-far-pages", cache=cache, slots=[300, 2, 130, 383], layouts={"index_cache": far_apart})
    add(f"{cache}-every-bf16", cache=cache, keys=_every_bf16, size=Size.MEDIUM)
    add(f"{cache}-serving-16k", cache=cache, tokens=16384, pages=200, size=Size.PRODUCTION)
for cache in "fp8", "bf16":
    add(f"{cache}-sliced-cache", cache=cache, layouts={"index_cache": sliced})
add("fp8-token-major-cache", cache="fp8", layouts={"index_cache": permuted(1, 0, 2)})
add("fp8-ties", cache="fp8", keys=_fp8_ties)
add("nvfp4-code-ties", cache="nvfp4", keys=_code_ties)
add("nvfp4-scale-ties", cache="nvfp4", keys=_scale_ties)
add(
    "int32-strided-slots",
    cache="nvfp4",
    index_dtype=INT32,
    index_layout=stepped,
    layouts={"index_k": unaligned},
)
add("far-keys", cache="nvfp4", tokens=3, layouts={"index_k": far_apart})
add("int32-far-pages", cache="fp8", slots=[300, 2], index_dtype=INT32, layouts={"index_cache": far_apart})
