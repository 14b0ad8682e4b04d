"""Shares ragged work out on the device: the units of all items in one line, and an equal stretch each.

Every warp finds the share by itself, which is quicker than meeting at barriers.
"""

import triton
import triton.language as tl

from ..launch import LANES


@triton.jit
def find_share(
    UNITS: tl.constexpr,
    batch: tl.tuple,
    items: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """A program's first item, its first unit within that item, and how many units it has, if any.

    `UNITS(batch, item, live, S)` gives the size of items, and 0 for one that is not `live`.
    """
    item = 0
    if items == 1:
        unit, count = _stretch(UNITS(batch, item, items == 1, S), rank, ranks)
    else:
        # Each lane sums a group of consecutive items. Find the group, then the item within it.
        lane, group = tl.arange(0, LANES), tl.cdiv(items, LANES)
        units = UNITS(batch, lane * group, lane * group < items, S)
        for member in range(1, group):
            units += UNITS(batch, lane * group + member, lane * group + member < items, S)
        unit, count = _stretch(tl.sum(units), rank, ranks)
        item, unit = _skip(units, unit)
        item *= group
        skipping = (group > 1) & (count > 0)
        while skipping:
            skipped, unit = _skip(UNITS(batch, item + lane, item + lane < items, S), unit)
            item += skipped
            skipping = (skipped == LANES) & (item < items)
    return item, unit, count


@triton.jit
def _stretch(total: tl.tensor, rank: tl.tensor, ranks: tl.tensor) -> tl.tuple:
    each = ((total + ranks - 1).to(tl.uint32) // ranks.to(tl.uint32)).to(tl.int32)
    return rank * each, tl.minimum(each, total - rank * each)


@triton.jit
def _skip(units: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """How many entries end at or before `unit`, and how far past them it lies."""
    passed = tl.cumsum(units) <= unit
    return tl.sum(passed.to(tl.int32)), unit - tl.sum(tl.where(passed, units, 0))
