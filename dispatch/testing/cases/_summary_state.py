"""The summaries and rings that both of Step5's updates write."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import BF16, UINT8
from ...ops.step5 import CHANNELS, REGION_TOKENS
from .._draw import Draw
from ._shared import HUGE, unwritten, vector


class State(NamedTuple):
    mean: Tensor
    ring: Tensor
    slots: Tensor
    bases: Tensor


def logits(draw: Draw, rows: int, spread: float) -> Tensor:
    """Channels lie up to `spread` apart. From about 46 on, the pooling's divisor meets its floor."""
    return draw.normal(rows, CHANNELS, scale=2) + torch.linspace(0, spread, CHANNELS)


def state_of(
    draw: Draw,
    owners: Tensor,
    positions: Tensor,
    *,
    per_page: int = 2,
    capacity: int = 12,
    spread: float = 0,
    key_scale: float = 1,
    padding: bool = False,
    stray: bool = False,
) -> State:
    """A shuffled cache and full rings for these tokens.

    With `padding`, two requests in three are inactive. With `stray`, most point past the cache or the rings.
    """
    requests, page_tokens = max(owners.tolist(), default=0) + 1, per_page * REGION_TOKENS
    used, page = (positions // page_tokens * requests + owners).unique(return_inverse=True)
    pages, rows = len(used) + 1, requests * (capacity + 1)
    slots = draw.permutation(pages)[page] * page_tokens + positions % page_tokens
    bases = draw.permutation(requests)[owners] * (capacity + 1) + 1
    if padding:
        slots[owners % 3 == 1], bases[owners % 3 == 2] = -1, -1
    if stray:
        slots += vector([0, pages, HUGE], torch.int64)[owners % 3] * page_tokens
        bases[owners == 0], bases[owners % 4 == 3], rows = rows, 2**40, rows + capacity // 2
    ring = torch.cat([draw.normal(rows, CHANNELS, scale=key_scale), logits(draw, rows, spread)], 1)
    return State(unwritten(pages, per_page, CHANNELS, dtype=UINT8), ring.to(BF16), slots, bases)
