"""What the builders of several ops need."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import INT32, INT64
from .._bits import poison
from .._draw import Draw
from ..layouts import stepped

HUGE = 2**31 - 1
ODD_METADATA: dict[str, Any] = {"index_dtype": INT64, "index_layout": stepped}


def vector(values: Iterable[int], dtype: torch.dtype = INT32) -> Tensor:
    return torch.tensor(list(values), dtype=dtype)


def starts_of(counts: Sequence[int]) -> Tensor:
    return vector(itertools.accumulate(counts, initial=0))


def unwritten(*shape: int, dtype: torch.dtype) -> Tensor:
    return poison(torch.empty(shape, dtype=dtype))


def scattered(count: int, longest: int, shortest: int = 0) -> list[int]:
    """Ragged lengths, the same on every run."""
    return [
        longest - (index * index * 31 + index * 7919) % (longest - shortest + 1) for index in range(count)
    ]


def page_table(
    draw: Draw,
    used: Sequence[int],
    columns: int,
    shares: Mapping[int, tuple[int, int]] | None = None,
    pool: int | None = None,
) -> tuple[Tensor, int]:
    """A shuffled table whose row r lists `used[r]` pages, then -1; and the page count, with one spare.

    `shares[r] = (other, n)` gives row r the first n entries of another, even past its own length.
    With `pool`, all but each row's last page come from that many, so that long requests cost little memory.
    """
    counts = vector(used, INT64)[:, None]
    table = torch.full((len(used), columns), -1)
    own = torch.arange(columns) < counts
    for request, (_, pages) in (shares or {}).items():
        own[request, :pages] = False
    if pool:
        common = torch.arange(columns) < counts - 1
        table[common], own = draw.integers(0, pool, int(common.sum())), own & ~common
    table[own] = (pool or 0) + torch.arange(int(own.sum()))
    for request, (other, pages) in (shares or {}).items():
        table[request, :pages] = table[other, :pages]
    order = draw.permutation((pool or 0) + int(own.sum()) + 1)
    if order[-1] == len(order) - 1:  # The last page must be used: in a `far_apart` cache only it is far.
        order = order.roll(1)
    return order[table].where(table >= 0, -1).int(), len(order)


def filled_entries(table: Tensor, lengths: Sequence[int], pages: int, per_page: int) -> Tensor:
    """`[pages, per_page]`: whether some request holds each entry."""
    counts = (vector(lengths, INT64)[:, None] - torch.arange(table.shape[1]) * per_page).clamp(0, per_page)
    most = torch.zeros(pages, dtype=INT64).scatter_reduce(
        0, table.long().clamp(min=0).flatten(), counts.flatten(), "amax"
    )
    return torch.arange(per_page) < most[:, None]


def traps(count: int, large: float) -> Tensor:
    """For cells that must not matter. NaN alone would not do: a GPU's maximum ignores it."""
    return torch.tensor([large, math.nan]).repeat(count // 2 + 1)[:count]


def spoil_pages(table: Tensor, pages: int) -> None:
    """Put ids outside the cache in the second column."""
    table[:, 1] = vector(itertools.islice(itertools.cycle([pages, -1, HUGE, -HUGE, pages + 1]), len(table)))
