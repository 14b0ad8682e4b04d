"""Cases of `ple_gate`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...arguments import BF16, FP16, FP32
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, padded, sliced, unaligned

PRODUCTION = {"streams": 4, "width": 2560}
NORM_WEIGHTS = "norm_key_w", "norm_query_w", "norm_conv_w"

_DISTINCT_VALUES = 2**18


def activations(draw: Draw, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """Normal values. A large tensor repeats them with an odd period, which is much quicker to make."""
    count = math.prod(shape)
    values = draw.normal(min(count, _DISTINCT_VALUES + 3), dtype=dtype, scale=scale)
    return values.repeat(-(-count // max(len(values), 1)))[:count].view(shape)


def build(
    draw: Draw,
    *,
    rows: int = 3,
    streams: int = 2,
    width: int = 72,
    dtype: torch.dtype = BF16,
    weight_dtype: torch.dtype | None = None,
    scale: float = 1.0,
    eps: float = 1e-6,
    edit: Callable[[Arguments], object] | None = None,
) -> Arguments:
    channels = streams * width
    arguments = {
        "key": activations(draw, rows, channels, dtype=dtype, scale=scale),
        "value": activations(draw, rows, width, dtype=dtype, scale=scale),
        "hidden": activations(draw, rows, channels, dtype=dtype, scale=scale),
        **{name: draw.normal(channels, dtype=weight_dtype or dtype, scale=0.5) for name in NORM_WEIGHTS},
        "eps": eps,
    }
    if edit:
        edit(arguments)
    return arguments


def _zero_rows(call: Arguments) -> None:
    for row, name in enumerate(("key", "value", "hidden")):
        call[name][row] = 0


def _not_finite(call: Arguments) -> None:
    call["key"][0, 1], call["hidden"][1, -1], call["value"][2, 5] = math.nan, math.inf, math.nan


def _aligned_with_hidden(call: Arguments) -> None:
    """Gates at both ends of the sigmoid. In fp16 the last row's dot product overflows."""
    call["key"].copy_(call["hidden"] * torch.tensor([[0.5], [-1], [1]]))
    for name in "norm_key_w", "norm_query_w":
        call[name][: call["value"].shape[1]] = 40


def _tiny_match(call: Arguments) -> None:
    call["key"].mul_(1e-12)


add = case_table({"ple_gate": build})

for label, dtype in {"bf16": BF16, "fp16": FP16}.items():
    add(label, dtype=dtype)
    add(f"{label}-saturated-gates", dtype=dtype, edit=_aligned_with_hidden)
    add(f"{label}-many-rows", dtype=dtype, rows=300, size=Size.MEDIUM)
add("each-rounding", rows=100)
add("one-token", rows=1)
add("no-tokens", rows=0)
add("fp32-weights", weight_dtype=FP32)
add("eps-matters", scale=0.01, eps=1e-3)
add("no-eps", eps=0.0)
add("zero-rows", edit=_zero_rows)
add("not-finite", edit=_not_finite)
add("tiny-match", edit=_tiny_match)
add("one-channel", streams=3, width=1)
add("odd-width", streams=3, width=37)
add("production-width", rows=1, **PRODUCTION)
add("slices-of-a-projection", layouts=dict.fromkeys(["key", "value", "hidden"], padded))
add("unaligned", layouts={"key": sliced, "value": sliced, "hidden": unaligned, "norm_query_w": unaligned})
add("far-rows", layouts={"key": far_apart})
add("wide-stream", rows=20, streams=1, width=8200, size=Size.MEDIUM)
add("serving-decode", rows=256, **PRODUCTION, size=Size.PRODUCTION)
add("serving-prefill", rows=2050, **PRODUCTION, dtype=FP16, weight_dtype=FP32, size=Size.PRODUCTION)
