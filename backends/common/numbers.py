"""Roundings and bounds that the kernels of all families use."""

import triton
import triton.language as tl


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """x as `DTYPE` would store it, in fp32."""
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """From any float format, saturating."""
    return x.to(tl.float32).to(tl.float8e4nv)


@triton.jit
def bounded(value: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Metadata of either width, as an int32 from 0 to `highest`."""
    return tl.minimum(tl.maximum(value, 0), highest).to(tl.int32)
