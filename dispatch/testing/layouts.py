"""Where a tensor lies in memory. Whatever lies round it or between its rows is poison, and is watched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._bits import poison_byte

GUARD_BYTES = 4096
FAR_ELEMENTS = 2**31

Layout = Callable[[Sequence[int]], tuple[list[int], int]]
"""From a shape to its strides and its offset from an aligned address, in elements."""


def packed(shape: Sequence[int]) -> tuple[list[int], int]:
    return [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))], 0


def unaligned(shape: Sequence[int]) -> tuple[list[int], int]:
    """Contiguous, one element off alignment."""
    return packed(shape)[0], 1


def padded(shape: Sequence[int]) -> tuple[list[int], int]:
    """An aligned slice of a larger buffer."""
    return packed([*(size + 1 for size in shape[:-1]), (shape[-1] // 16 + 2) * 16])[0], 16


def sliced(shape: Sequence[int]) -> tuple[list[int], int]:
    """A slice of a larger buffer, with odd strides and off alignment."""
    return packed([(size + 1) | 1 for size in shape])[0], 1


def stepped(shape: Sequence[int]) -> tuple[list[int], int]:
    """Every third element of such a slice, so that the last stride is not 1."""
    return [3 * stride for stride in sliced(shape)[0]], 1


def pooled(shape: Sequence[int]) -> tuple[list[int], int]:
    """The middle layer of a pool that interleaves the pages of three."""
    page, *inner = packed(shape)[0]
    return [3 * page, *inner], page


def permuted(*order: int, within: Layout = packed) -> Layout:
    """Stored with its axes in this order, outermost first."""

    def layout(shape: Sequence[int]) -> tuple[list[int], int]:
        strides, offset = within([shape[axis] for axis in order])
        return [strides[order.index(axis)] for axis in range(len(shape))], offset

    return layout


def far_apart(shape: Sequence[int]) -> tuple[list[int], int]:
    """The first axis spans 2³¹ elements, with a stride that fits in 32 bits if it has 3 entries or more."""
    stride = -(-FAR_ELEMENTS // max(shape[0] - 1, 1) // 256) * 256
    return [stride, *packed(shape)[0][1:]], 0


@dataclass(frozen=True)
class Guarded:
    tensor: Tensor
    window: Tensor
    """Bytes that cover the tensor, its gaps and its guards."""


def allocate_guarded(
    shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> Guarded:
    """A poisoned tensor. The gaps of a `far_apart` one are never touched, so on a CPU they cost no memory."""

    def size_without(skipped: int | None) -> int:
        last = sum((shape[axis] - 1) * strides[axis] for axis in range(len(shape)) if axis != skipped)
        return (offset + (last + 1 if all(shape) else 0)) * dtype.itemsize + 2 * GUARD_BYTES

    window = memory = torch.empty(size_without(None), dtype=torch.uint8, device=device)
    if len(memory) > FAR_ELEMENTS:
        far = strides.index(max(strides))
        step, piece = strides[far] * dtype.itemsize, size_without(far)
        if step > 4 * piece:
            window = memory.as_strided((shape[far], piece), (step, 1))
    window.fill_(poison_byte(dtype))
    return Guarded(
        memory.view(dtype).as_strided(shape, strides, GUARD_BYTES // dtype.itemsize + offset), window
    )
