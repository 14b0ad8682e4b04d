"""Checks of values on the device, for `DISPATCH_DEBUG=1`. Each of them waits for the device."""

import torch
from torch import Tensor

from ..arguments import ArgumentError


def require_values(
    name: str,
    values: Tensor,
    low: int | Tensor | None,
    high: int | Tensor | None,
    where: Tensor | None = None,
) -> None:
    """Name the first element outside [low, high]."""
    values = values.long()
    lows = torch.as_tensor(-(2**63) if low is None else low, device=values.device).expand_as(values)
    highs = torch.as_tensor(2**63 - 1 if high is None else high, device=values.device).expand_as(values)
    outside = (values < lows) | (values > highs)
    for at in (outside if where is None else outside & where).nonzero()[:1].tolist():
        value, least, most = (int(tensor[tuple(at)]) for tensor in (values, lows, highs))
        needed = f"at least {least}" if value < least else f"at most {most}"
        raise ArgumentError(f"{name}{at} is {value}, but must be {needed}")


def require_distinct(name: str, values: Tensor, where: Tensor) -> None:
    """Name a value that occurs twice."""
    distinct, counts = values[where].unique(return_counts=True)
    for value in distinct[counts > 1][:1].tolist():
        raise ArgumentError(f"{name} holds {value} more than once, but its entries must be distinct")


def require_starts(name: str, starts: Tensor, rows: int) -> None:
    """Request boundaries must rise from 0 to at most `rows`."""
    require_values(name, starts[:1], 0, 0)
    require_values(name, starts, starts.cummax(0).values, rows)


def require_pages(name: str, table: Tensor, used: Tensor, pages: int) -> None:
    """The first `used[r]` entries of row r must be pages."""
    columns = torch.arange(table.shape[1], device=table.device)
    require_values(name, table[: len(used)], 0, pages - 1, where=columns < used[:, None])
