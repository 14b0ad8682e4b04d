"""Random tensors and serving metadata, on the default device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import BF16, INT32


def normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=BF16).to(dtype)


def even_starts(requests: int, query_len: int) -> Tensor:
    return torch.arange(requests + 1, dtype=INT32) * query_len


class Paging(NamedTuple):
    table: Tensor
    lengths: Tensor
    pages: int


def shuffled_pages(requests: int, context: int, page_size: int, ragged: bool = False) -> Paging:
    """In a ragged batch, the first request fills the context and the others have 1/256 to 1/16 of it."""
    lengths = torch.full((requests,), context, dtype=INT32)
    if ragged:
        lengths[1:].random_(context // 256, context // 16)
    live = torch.arange(0, context, page_size) < lengths[:, None]
    pages = int(live.sum())
    table = torch.zeros_like(live, dtype=INT32).masked_scatter_(live, torch.randperm(pages, dtype=INT32))
    return Paging(table, lengths, pages)
