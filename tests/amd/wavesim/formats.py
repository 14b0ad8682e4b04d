"""LLVM's types as NumPy arrays.

A value has the shape [waves, lanes], and a vector one axis more. The first two may be 1, if all agree.
Integers are unsigned, a pointer is a 64-bit integer, and a bfloat is held as its bits.
"""

from typing import NamedTuple

import numpy as np
import torch

LANES = 64
GLOBAL, LDS, CONSTANT = 1, 3, 4
"""Address spaces."""

_DTYPES = {
    "i1": np.bool_,
    "i8": np.uint8,
    "i16": np.uint16,
    "i32": np.uint32,
    "i64": np.uint64,
    "ptr": np.uint64,
    "bfloat": np.uint16,
    "half": np.float16,
    "float": np.float32,
    "double": np.float64,
}
_BYTES = torch.arange(256, dtype=torch.uint8)
FP8 = {
    "gfx942": _BYTES.view(torch.float8_e4m3fnuz).float().numpy(),
    "gfx950": _BYTES.view(torch.float8_e4m3fn).float().numpy(),
}
"""The value of each byte. The same instructions read another flavour on each architecture."""


class Fault(Exception):
    """The kernel did something wrong, or something that has no model."""


class Type(NamedTuple):
    scalar: str
    shape: tuple[int, ...] = ()
    space: int = 0

    @property
    def dtype(self):
        if self.scalar not in _DTYPES:
            raise Fault(f"no model of the type {self.scalar}")
        return np.dtype(_DTYPES[self.scalar])

    @property
    def size(self):
        return self.dtype.itemsize * (self.shape or (1,))[0]

    def numbers(self, value):
        """In a form that NumPy can compute with."""
        return (value.astype(np.uint32) << 16).view(np.float32) if self.scalar == "bfloat" else value

    def rounded(self, numbers):
        if self.scalar != "bfloat":
            return numbers.astype(self.dtype, copy=False)
        return torch.from_numpy(numbers.astype(np.float32)).bfloat16().view(torch.uint16).numpy()

    def from_bytes(self, data):
        value = np.ascontiguousarray(data).view(self.dtype)
        return value if self.shape else value[..., 0]


def to_bytes(value):
    return np.ascontiguousarray(value).view(np.uint8).reshape(*value.shape[:2], -1)


def signed(value):
    return -value.astype(np.int8) if value.dtype == bool else value.view(f"i{value.itemsize}")


def per_lane(flags, value):
    """A [waves, lanes] array, ready to be broadcast against a value that may be a vector."""
    return flags[..., None] if value.ndim > flags.ndim else flags
