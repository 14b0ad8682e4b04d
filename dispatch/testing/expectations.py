"""The ways in which an output may differ from the reference's. Each judges every element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..formats import bits
from ._bits import first_true

FP32_SUM_ERROR = 2e-5
FP8_SUM_ERROR = 2**-10
"""Hopper's FP8 matrix unit has a short accumulator."""
SENTINEL = 1e20
"""A score this large marks a forced block, and must be exact."""
FLIPPED_SHARE = 0.02
"""A missing rounding moves many cells a little, and another order of summation only a few."""
LEAST_FLIPS = 4
"""An output too small for a share to mean much may still hold this many flipped roundings."""


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0
    """The worst error, as a share of the largest ordinary value."""
    mismatch: str | None = None


@dataclass(kw_only=True)
class Exact:
    """The same bits. Masks broadcast to the output's shape."""

    want: Tensor
    free: Tensor | None = None
    """The cells that the contract leaves unspecified."""

    def specified(self, got: Tensor) -> Tensor:
        """The bits that must not move from run to run."""
        return bits(got) if self.free is None else bits(got).masked_fill(self.free, 0)

    def judge(self, name: str, got: Tensor) -> Verdict:
        differs = self.specified(got) != self.specified(self.want)
        if not differs.any():
            return Verdict()
        wrong, error, rule = self._excuse(got, differs)
        return Verdict(error, describe_cells(name, wrong, got, self.want) + rule if wrong.any() else None)

    def _excuse(self, got: Tensor, differs: Tensor) -> tuple[Tensor, float, str]:
        """The differing cells that are wrong, the worst error, and the rule that they break."""
        return differs, math.inf, ""


@dataclass(kw_only=True)
class Scores(Exact):
    """Within `error` of the largest ordinary score. Sentinels and infinities are exact."""

    error: float
    untouched: Tensor | None = None
    """The cells that must keep their bits."""

    def _excuse(self, got: Tensor, differs: Tensor) -> tuple[Tensor, float, str]:
        ordinary = _ordinary(self.want)
        for mask in self.free, self.untouched:
            ordinary = ordinary if mask is None else ordinary & ~mask
        largest = _largest(self.want, ordinary)
        gap = (got - self.want).abs().nan_to_num(math.inf, math.inf).where(ordinary, math.inf)
        wrong = differs & (gap > self.error * largest)
        return (
            wrong,
            _share(gap.where(differs, 0), largest),
            f"; scores may be off by {self.error * largest:.3g}",
        )


@dataclass(kw_only=True)
class Rounded(Exact):
    """A few cells may be a step or two of `dtype` off, as when a sum in another order flips a rounding."""

    dtype: torch.dtype
    """The format whose step counts. Bytes are read as this format."""
    computed: Tensor | None = None
    """Which rows, along `axis`, the op computes. The others are exact."""
    axis: int = -1
    spare_cells: int = LEAST_FLIPS
    """This many cells may differ, even if they are more than the share."""

    def _excuse(self, got: Tensor, differs: Tensor) -> tuple[Tensor, float, str]:
        wrong = differs.clone()
        rows = torch.ones_like(differs.select(self.axis, 0))
        if self.computed is not None:
            rows &= self.computed
        if not rows.any():
            return wrong, math.inf, ""
        have, want = (self._values(tensor, rows) for tensor in (got, self.want))
        moved = differs.movedim(self.axis, -1)[rows] & (have != want) & ~(have.isnan() & want.isnan())
        ordinary, step = _ordinary(want), torch.finfo(self.dtype).eps
        size = want.abs().where(ordinary, 0)
        gap = (have - want).abs().nan_to_num(math.inf, math.inf).where(ordinary, math.inf).where(moved, 0)
        # The second term is for sums that cancel: their error scales with the terms, not with the result.
        broken = gap > 2 * step * size + min(step, 2**-7) * size.amax(-1, keepdim=True)
        rule = ""
        if not broken.any() and moved.sum() > max(FLIPPED_SHARE * moved.numel(), self.spare_cells):
            broken, rule = (
                moved,
                f"; each is close, but only {FLIPPED_SHARE:.0%} of computed cells may differ",
            )
        wrong.movedim(self.axis, -1)[rows] = broken
        return wrong, _share(gap, float(size.max())), rule

    def _values(self, tensor: Tensor, rows: Tensor) -> Tensor:
        stored = self.dtype if tensor.dtype == torch.uint8 else tensor.dtype
        return bits(tensor).movedim(self.axis, -1)[rows].view(stored).float()


@dataclass(kw_only=True)
class Selection(Exact):
    """The same ids, but for swaps among ordinary scores within `error` of the largest."""

    score: Callable[[], Tensor]
    """The reference's scores: -inf for what is no candidate, and NaN for an unspecified one."""
    error: float
    ascending_ids: bool = False
    """The ids are in their own order, and not best first."""

    @cached_property
    def _scores(self) -> Tensor:
        return torch.nn.functional.pad(self.score(), (0, 1), value=-math.inf)

    def specified(self, got: Tensor) -> Tensor:
        return got.masked_fill(self._scores.isnan().any(-1, keepdim=True), 0)

    def judge(self, name: str, got: Tensor) -> Verdict:
        return Verdict() if torch.equal(got, self.want) else super().judge(name, got)

    def _excuse(self, got: Tensor, differs: Tensor) -> tuple[Tensor, float, str]:
        have, want = self._at(got), self._at(self.want)
        wrong = differs & ~(_ordinary(have) & _ordinary(want))
        ordered = got if self.ascending_ids else got.sort().values
        disordered = (ordered[..., 1:] <= ordered[..., :-1]) & (ordered[..., :-1] >= 0)
        wrong |= differs & disordered.any(-1, keepdim=True)
        if self.ascending_ids:
            gap = (
                (have.sort().values - want.sort().values).abs().nan_to_num(0, math.inf).amax(-1, keepdim=True)
            )
        else:
            gap = (have - want).abs().nan_to_num(0, math.inf)
        largest = _largest(self._scores, _ordinary(self._scores))
        wrong |= differs & (gap > self.error * largest)
        rule = f"; ids may swap only if their scores are within {self.error * largest:.3g}"
        return wrong, _share(gap.where(differs, 0), largest), rule

    def _at(self, ids: Tensor) -> Tensor:
        nothing = self._scores.shape[-1] - 1
        return self._scores.gather(-1, ids.long().where((ids >= 0) & (ids < nothing), nothing))


def describe_cells(name: str, wrong: Tensor, got: Tensor, want: Tensor) -> str:
    at = first_true(wrong)
    have, needed = (_show(tensor[at]) for tensor in (got, want))
    return f"{name}{list(at)} is {have}, but should be {needed} ({int(wrong.sum())} of {wrong.numel()} wrong)"


def _show(cell: Tensor) -> str:
    if cell.dtype == torch.uint8:
        return f"{int(cell):#04x}"
    if not cell.is_floating_point():
        return str(int(bits(cell)))
    value = float(cell.float())
    return f"nan ({int(bits(cell)) % 256 ** cell.element_size():#x})" if math.isnan(value) else f"{value:.9g}"


def _ordinary(values: Tensor) -> Tensor:
    return values.abs() < SENTINEL


def _largest(values: Tensor, among: Tensor) -> float:
    return float(values.abs().where(among, 0).max())


def _share(gap: Tensor, largest: float) -> float:
    worst = float(gap.max())
    return worst / largest if largest else math.inf if worst else 0.0
