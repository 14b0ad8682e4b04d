"""Shares ragged work out on the device: the units of all items in one line, and an equal stretch each."""

import triton
import triton.language as tl

_CHUNK = tl.constexpr(256)


@triton.jit
def find_share(
    UNITS: tl.constexpr,
    batch: tl.tuple,
    items: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """A program's first item, its first unit within that item, and the number of its units.

    `UNITS(batch, item, live, S)` gives the size of items, and 0 for one that is not `live`.
    """
    item, before = 0, 0
    if items == 1:
        start, count = _stretch(UNITS(batch, item, items == 1, S), rank, ranks)
    else:
        index = tl.arange(0, _CHUNK)
        leading = UNITS(batch, index, index < items, S)
        units = leading
        for first in range(_CHUNK, items, _CHUNK):
            units += UNITS(batch, first + index, first + index < items, S)
        start, count = _stretch(tl.sum(units), rank, ranks)

        units, first = leading, 0
        while first == item:
            passed = before + tl.cumsum(units) <= start
            passed &= first + index < items
            more_items, more_units = tl.split(tl.sum(tl.join(passed.to(tl.int32), passed * units), 0))
            item, before, first = item + more_items, before + more_units, first + _CHUNK
            if first == item:
                units = UNITS(batch, first + index, first + index < items, S)
    return item, start - before, count


@triton.jit
def _stretch(total: tl.tensor, rank: tl.tensor, ranks: tl.tensor) -> tl.tuple:
    each, longer = total // ranks, total % ranks
    return rank * each + tl.minimum(rank, longer), each + (rank < longer).to(tl.int32)
