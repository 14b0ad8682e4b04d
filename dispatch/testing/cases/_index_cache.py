"""MiniMax-M3 caches, in each format."""

import math

import torch
from torch import Tensor

from ...arguments import BF16, FP8, UINT8
from ...formats import FP8_MAX
from ...ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, NVFP4_CODE_BYTES, NVFP4_GROUP, NVFP4_TOKEN_BYTES
from .._draw import Draw, cast_to
from ._shared import traps

FORMATS = {"nvfp4": UINT8, "fp8": FP8, "bf16": BF16}
_GROUPS = KEY_WIDTH // NVFP4_GROUP
_SIZES = {"saturating": 700, "subnormal": 2**-8}


def index_cache(draw: Draw, cache: str, keys: str, filled: Tensor, gain: Tensor) -> Tensor:
    """Tokens are `gain` times the usual size where `filled`, and traps elsewhere.

    `keys` is "normal", "positive", "whole" (so that sums are exact), "saturating", "subnormal", "some-nan"
    or, for NVFP4, "negative-scales".
    """
    pages = len(filled)
    gain = torch.ones_like(gain) if keys == "whole" else gain * _SIZES.get(keys, 1)
    if keys == "some-nan":
        gain[::3, 5] = math.nan
    gain = gain.where(filled, traps(BLOCK_TOKENS, FP8_MAX))[..., None]
    if cache != "nvfp4":
        values = draw.normal(pages, BLOCK_TOKENS, KEY_WIDTH)
        values = values.abs() if keys == "positive" else (values / 2).round() if keys == "whole" else values
        return cast_to(values.mul_(gain), FORMATS[cache])
    codes = draw.integers(0, 256, pages, NVFP4_CODE_BYTES, dtype=UINT8)
    scales = draw.uniform(0.1, 0.6, pages, BLOCK_TOKENS, _GROUPS)
    if keys == "positive":
        codes &= 0x77
    elif keys == "whole":
        codes, scales = codes & 0xAA, torch.ones_like(scales)
    elif keys == "negative-scales":
        scales *= draw.among([1, -1, -1, 0, -0.0], *scales.shape)
    elif keys == "subnormal":
        scales *= 6
    scale_bytes = cast_to(scales * gain, FP8).view(UINT8).flatten(1)
    return torch.cat([codes, scale_bytes], 1).view(pages, BLOCK_TOKENS, NVFP4_TOKEN_BYTES)
