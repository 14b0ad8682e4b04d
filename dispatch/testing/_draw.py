"""Seeded values for cases."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..arguments import FP8, FP32, INT64
from ..formats import to_fp8


class Draw:
    """Draws on the CPU, so that a failure on one device can be studied on another."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = FP32, scale: float = 1.0) -> Tensor:
        return cast_to(torch.randn(shape, generator=self._generator, dtype=FP32).mul_(scale), dtype)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=FP32).mul_(high - low).add_(low)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = INT64) -> Tensor:
        """From `low` up to, but not including, `high`."""
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype)

    def among(self, values: list[float], *shape: int) -> Tensor:
        return torch.tensor(values, dtype=FP32)[self.integers(0, len(values), *shape)]

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)


def cast_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates on the way to FP8."""
    return to_fp8(values) if dtype == FP8 else values.to(dtype)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
