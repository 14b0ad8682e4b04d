"""Copies and poison, bit for bit, so that NaN payloads and signed zeros count."""

import torch
from torch import Tensor

from ..formats import bits


def snapshot(tensor: Tensor) -> Tensor:
    return bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def poison_byte(dtype: torch.dtype) -> int:
    """NaN in every float format, FP8 held as uint8 included. For ids, not -1: that is an answer."""
    return 0xFF if dtype.is_floating_point or dtype == torch.uint8 else 0x5A


def poison(tensor: Tensor) -> Tensor:
    size = tensor.element_size()
    pattern = int.from_bytes(bytes([poison_byte(tensor.dtype)]) * size, signed=size > 1)
    if size > 1 and tensor.is_floating_point():
        pattern ^= 0x24  # Arithmetic can give the NaN of all ones, and a cell would then seem unwritten.
    bits(tensor).fill_(pattern)
    return tensor


def first_true(mask: Tensor) -> tuple[int, ...]:
    flat = mask.flatten().view(torch.uint8).argmax().cpu()
    return tuple(int(axis) for axis in torch.unravel_index(flat, mask.shape))
