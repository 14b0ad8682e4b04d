"""The NVFP4 page: 128 × 64 bytes of 4-bit codes, then 128 × 8 FP8 scales, one for 16 dimensions."""

import torch
from torch import Tensor

from dispatch.arguments import FP8
from dispatch.formats import to_fp8
from dispatch.ops.minimax_m3 import BLOCK_TOKENS, NVFP4_CODE_BYTES, NVFP4_GROUP

from .indexing import arange

_SIGN = 8


def regions(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of `[..., 128, 72]` pages: code bytes `[..., 128, 64]` and scale bytes `[..., 128, 8]`."""
    flat = pages.flatten(-2)
    codes, scales = flat[..., :NVFP4_CODE_BYTES], flat[..., NVFP4_CODE_BYTES:]
    return codes.unflatten(-1, (BLOCK_TOKENS, -1)), scales.unflatten(-1, (BLOCK_TOKENS, -1))


def quantise(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The code bytes and scale bytes of `[T, 128]` keys."""
    groups = keys.float().unflatten(-1, (-1, NVFP4_GROUP))
    scales = to_fp8(groups.abs().amax(-1, keepdim=True) * (1 / 6))
    scaled = groups * torch.where(scales.float() == 0, 0, scales.float().reciprocal())
    # Count the midpoints that are passed. On a midpoint, go up only to an even code.
    below = arange(7, keys)
    midpoints, size = (_magnitude(below) + _magnitude(below + 1)) / 2, scaled.abs()[..., None]
    codes = torch.where(below % 2 == 1, size >= midpoints, size > midpoints).sum(-1, dtype=torch.uint8)
    codes = (codes + _SIGN * scaled.signbit().byte()).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.squeeze(-1).view(torch.uint8)


def dequantise(pages: Tensor) -> Tensor:
    """The keys `[..., 128, 128]` of pages: each code times its scale, rounded to FP8."""
    byte = arange(256, pages)
    code = torch.stack([byte & 15, byte >> 4], -1)
    value = _magnitude(code % _SIGN) * torch.where(code < _SIGN, 1, -1)
    key_pairs = to_fp8(byte.byte().view(FP8).float()[:, None, None] * value).float()
    codes, scales = regions(pages)
    scale_and_codes = scales.int()[..., None] * 256 + codes.unflatten(-1, (-1, NVFP4_GROUP // 2))
    return key_pairs.view(-1, 2).index_select(0, scale_and_codes.flatten()).view(*codes.shape[:-1], -1)


def _magnitude(code: Tensor) -> Tensor:
    """0, 0.5, 1, 1.5, 2, 3, 4, 6. Computed, because a CUDA graph cannot copy a table from the host."""
    return torch.where(code < 4, code.float() / 2, (2 + code % 2) * (code // 2 - 1))
