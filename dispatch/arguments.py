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


def require_values(
    name: str,
    values: torch.Tensor,
    low: int | torch.Tensor | None,
    high: int | torch.Tensor | None,
    where: torch.Tensor | None = None,
) -> None:
    """For `DISPATCH_DEBUG`: name the first element outside [low, high]. Reads the device."""
    values = values.long()
    lows = torch.as_tensor(-(2**63) if low is None else low, device=values.device).expand_as(values)
    highs = torch.as_tensor(2**63 - 1 if high is None else high, device=values.device).expand_as(values)
    outside = (values < lows) | (values > highs)
    for at in (outside if where is None else outside & where).nonzero()[:1].tolist():
        value, least, most = (int(tensor[tuple(at)]) for tensor in (values, lows, highs))
        needed = f"at least {least}" if value < least else f"at most {most}"
        raise ArgumentError(f"{name}{at} is {value}, but must be {needed}")


def require_distinct(name: str, values: torch.Tensor, where: torch.Tensor) -> None:
    """For `DISPATCH_DEBUG`: name a value that occurs twice. Reads the device."""
    distinct, counts = values[where].unique(return_counts=True)
    for value in distinct[counts > 1][:1].tolist():
        raise ArgumentError(f"{name} holds {value} more than once, but its entries must be distinct")


def require_starts(name: str, starts: torch.Tensor, rows: int) -> None:
    """For `DISPATCH_DEBUG`: request boundaries must rise from 0 to at most `rows`. Reads the device."""
    require_values(name, starts[:1], 0, 0)
    require_values(name, starts, starts.cummax(0).values, rows)


def require_pages(name: str, table: torch.Tensor, used: torch.Tensor, pages: int) -> None:
    """For `DISPATCH_DEBUG`: the first `used[r]` entries of row r must be pages. Reads the device."""
    columns = torch.arange(table.shape[1], device=table.device)
    require_values(name, table[: len(used)], 0, pages - 1, where=columns < used[:, None])
