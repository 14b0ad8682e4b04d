"""Conversions between number formats, for backends and tests that are written in PyTorch."""

import torch
from torch import Tensor

from .arguments import FP8

FP8_MAX = 448
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """A view as integers, which keep NaN payloads and signed zeros, and have the kernels that FP8 lacks."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def to_fp8(values: Tensor) -> Tensor:
    """Round to nearest-even, saturating: torch's own cast may overflow to NaN."""
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(FP8)
