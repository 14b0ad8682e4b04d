"""Rows of scores that top-k kernels get wrong."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...arguments import FP32, INT32
from .._draw import Draw
from ._shared import traps

_TINY, _LARGEST = 2.0**-149, torch.finfo(FP32).max


def _shuffled_steps(draw: Draw, rows: int, width: int, first: float, step: int) -> Tensor:
    """Distinct scores, `step` ulps apart."""
    order = draw.uniform(0, 1, rows, width).argsort(1).int()
    return (torch.tensor(first).view(INT32) + order * step).view(FP32)


def _peaks(draw: Draw, rows: int, width: int) -> Tensor:
    """All the best at one stride, so that they fall to one lane or one slice of a split row."""
    stride = 2 ** (1 + torch.arange(rows)[:, None] % 10)
    return draw.normal(rows, width) + 100 * (torch.arange(width) % stride == 1)


def _cluster(draw: Draw, rows: int, width: int) -> Tensor:
    """All the best side by side."""
    centre = draw.integers(0, width, rows, 1)
    return draw.normal(rows, width) + 100 * ((torch.arange(width) - centre).abs() < 40)


def _sprinkled(values: list[float], share: float) -> Callable[[Draw, int, int], Tensor]:
    return lambda draw, rows, width: torch.where(
        draw.uniform(0, 1, rows, width) < share, draw.among(values, rows, width), draw.normal(rows, width)
    )


PATTERNS: dict[str, Callable[[Draw, int, int], Tensor]] = {
    "random": lambda draw, rows, width: draw.normal(rows, width, scale=30),
    "ascending": lambda draw, rows, width: torch.arange(width).float().repeat(rows, 1) - 7,
    "descending": lambda draw, rows, width: 7 - torch.arange(width).float().repeat(rows, 1),
    "constant": lambda draw, rows, width: draw.normal(rows, 1).repeat(1, width),
    "negative": lambda draw, rows, width: draw.uniform(-9, -1, rows, width),
    "few-values": lambda draw, rows, width: draw.normal(rows, width).round() + 0.5,
    "mostly-zero": lambda draw, rows, width: (draw.uniform(0, 1, rows, width) - 0.97).clamp(min=0),
    "strided-peaks": _peaks,
    "clustered-peaks": _cluster,
    "close": lambda draw, rows, width: _shuffled_steps(
        draw, rows, width, 1.0, max(1, 2**21 // max(width, 1))
    ),
    "one-ulp-apart": lambda draw, rows, width: _shuffled_steps(draw, rows, width, 1.0, 1),
    "negative-ulps": lambda draw, rows, width: _shuffled_steps(draw, rows, width, -3.0, 1),
    "signed-zeros": lambda draw, rows, width: draw.among([0.0, -0.0, -0.0, -0.0, -1.0], rows, width),
    "subnormal": lambda draw, rows, width: draw.integers(-90, 30, rows, width).float() * _TINY,
    "all-minus-inf": lambda draw, rows, width: torch.full((rows, width), -math.inf),
    "mostly-minus-inf": _sprinkled([-math.inf] * 30 + [-_LARGEST], 0.97),
    "infinities": _sprinkled([math.inf, -math.inf, _LARGEST, 1e30, 1e29], 0.04),
    "nan": _sprinkled([math.nan, -math.nan, -math.inf], 0.95),
}


def score_rows(draw: Draw, pattern: str, candidates: Tensor, width: int) -> Tensor:
    """One row for each count of candidates, with traps after them. "mixed" takes the patterns in turn."""
    if pattern == "mixed":
        scores = torch.empty(len(candidates), width)
        kinds = [make for name, make in PATTERNS.items() if name != "nan"]
        for first, make in enumerate(kinds):
            scores[first :: len(kinds)] = make(draw, len(scores[first :: len(kinds)]), width)
    else:
        scores = PATTERNS[pattern](draw, len(candidates), width)
    return scores.where(torch.arange(width) < candidates[:, None], traps(width, math.inf))
