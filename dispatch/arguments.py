"""Annotations that say what an op's arguments must be: `Annotated[Tensor, reads("T, 128", BF16)]`.

A shape is a comma-separated list. Each entry is one of:

- a new name, which takes that size and stands for it in later entries;
- an expression over integer arguments and earlier names, which the size must equal;
- `>= expression`, a least size;
- `_`, any size.

The shape "..." takes any number of dimensions. A new name or `_` may be at most `MAX_SIZE`.
"""

import math
from dataclasses import dataclass

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP8, UINT8 = torch.float8_e4m3fn, torch.uint8
INT32, INT64 = torch.int32, torch.int64
INT32_MAX = 2**31 - 1
MAX_SIZE = 10**9
"""Kernels count in 32 bits, and need room to round a count up or to step past its end."""

DType = torch.dtype | str
"""A dtype, or the name of an earlier argument whose dtype is meant."""


class ArgumentError(ValueError):
    """Raised by a check, so nothing has been written. The caller gets it with the op's name in front."""


@dataclass(frozen=True)
class Layout:
    shape: str
    dtypes: tuple[DType, ...]
    written: bool
    any_strides: bool
    """If false, the last stride must be 1 and the others are free."""


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"


@dataclass(frozen=True)
class Limit:
    """A rule that an expression over sizes and arguments is at most `most`. The error blames `argument`."""

    argument: str
    expression: str
    most: int = MAX_SIZE


def reads(shape: str, *dtypes: DType, any_strides: bool = False) -> Layout:
    """A tensor that the op leaves as it is."""
    return Layout(shape, dtypes, False, any_strides)


def writes(shape: str, *dtypes: DType, any_strides: bool = False) -> Layout:
    """A tensor that the op changes in place. It must not overlap itself."""
    return Layout(shape, dtypes, True, any_strides)


def indices(shape: str) -> Layout:
    """Metadata that the op reads: int32 or int64, with any strides."""
    return reads(shape, INT32, INT64, any_strides=True)


def within(low: float, high: float = INT32_MAX) -> Bounds:
    """The range of a scalar, both ends included."""
    return Bounds(low, high)
