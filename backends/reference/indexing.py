"""Gathers, scatters and chunks that never read a tensor on the host, so that they run in a CUDA graph."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dispatch.formats import bits

CHUNK_ELEMENTS = 2**23
"""The size of a temporary. Even in float64, a dozen of them stay under 1 GiB."""


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Cut `range(count)` into pieces of about `CHUNK_ELEMENTS`."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def arange(span: int | slice, like: Tensor) -> Tensor:
    start, stop = (span.start, span.stop) if isinstance(span, slice) else (0, span)
    return torch.arange(start, stop, device=like.device)


def take(source: Tensor, *index: Tensor) -> Tensor:
    """`source[index]`, with zeros wherever an index is out of range."""
    inside, clamped = _bounded(source, index)
    if 0 in source.shape[: len(index)]:
        return source.new_zeros((*inside.shape, *source.shape[len(index) :]))
    values = bits(source)[clamped]
    return values.masked_fill_(~_widened(inside, values), 0).view(source.dtype)


def put(target: Tensor, index: tuple[Tensor, ...], values: Tensor, where: Tensor | None = None) -> None:
    """`target[index] = values`, skipping each index that is out of range or not `where`."""
    inside, clamped = _bounded(target, index)
    live = (inside if where is None else inside & where).flatten()
    if target.numel() == 0 or live.numel() == 0:
        return
    # Dropping rows would need their count on the host. So a skipped row repeats the first live write,
    # or, if there is none, rewrites one cell with its own bits.
    source = torch.where(live, arange(len(live), live), live.byte().argmax())
    places = tuple(axis.flatten()[source] for axis in clamped)
    new = bits(values.to(target.dtype)).flatten(0, inside.dim() - 1)[source]
    cells = bits(target)
    cells[places] = torch.where(live.any(), new, cells[tuple(axis[:1] for axis in places)])


def owners(starts: Tensor, rows: int) -> Tensor:
    """For each row, the last entry of `starts` at or before it."""
    return torch.searchsorted(starts.long().contiguous(), arange(rows, starts), right=True) - 1


def ragged_requests(starts: Tensor, seq_lens: Tensor, rows: int) -> Iterator[tuple[int, slice, int]]:
    """Each request that has rows: its number, its rows and its length. This reads the device."""
    bounds = starts.clamp(0, rows).tolist()
    for request, length in enumerate(seq_lens[: len(bounds) - 1].tolist()):
        if bounds[request] < bounds[request + 1]:
            yield request, slice(bounds[request], bounds[request + 1]), length


def _bounded(tensor: Tensor, index: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
    axes = list(zip(torch.broadcast_tensors(*(axis.long() for axis in index)), tensor.shape, strict=False))
    inside = torch.stack([(axis >= 0) & (axis < size) for axis, size in axes]).all(0)
    return inside, tuple(axis.clamp(0, size - 1) for axis, size in axes)


def _widened(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view((*mask.shape, *[1] * (like.dim() - mask.dim())))
