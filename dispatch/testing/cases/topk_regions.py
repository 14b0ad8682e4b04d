"""Cases of `topk_regions`."""

from collections.abc import Sequence

import torch

from ...arguments import INT32, INT64
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, padded, sliced, stepped, unaligned
from ._score_rows import PATTERNS, score_rows
from ._shared import HUGE, scattered, vector


def select(
    draw: Draw,
    *,
    current: Sequence[int],
    pattern: str = "random",
    topk: int = 512,
    width: int | None = None,
    sort: bool = True,
    with_lengths: bool = False,
) -> Arguments:
    regions = vector([*current, 3], INT64)
    return {
        "scores": score_rows(draw, pattern, regions[:-1], max([*current, 1]) if width is None else width),
        "current": regions,
        "topk": topk,
        "topk_lengths": regions.to(torch.int32) if with_lengths else None,
        "sort": sort,
    }


add = case_table({"topk_regions": select})
RAGGED = [1500, 0, 300, -1]
LENGTHS = [600, 1024, 1025, 3000, 8193, 16383, 32768, 32769, 50001]

for name in PATTERNS:
    add(name, pattern=name, current=[700, 3000])
    add(f"{name}-long", pattern=name, current=LENGTHS, size=Size.MEDIUM)
    add(f"{name}-1m-tokens", pattern=name, current=scattered(11, 131072, 20000), size=Size.PRODUCTION)
for k in 1, 3, 100, 511, 513, 1024:
    add(f"k{k}", topk=k, current=[2100, k + 1, k, k - 1], pattern="few-values")
    add(f"k{k}-long", topk=k, current=scattered(19, 70000, 900), pattern="mixed", size=Size.PRODUCTION)
add("round-powers-of-two", current=[n + step for n in (1024, 8192) for step in (-1, 0, 1)])
add("list-overflows", pattern="strided-peaks", current=[600, 9000])
add("long-row-among-short", current=[33000, 700, 0], width=131072, topk=64)
add("long-row-of-ties", pattern="mostly-zero", current=[33000], topk=1024)
add("fewer-columns-than-k", current=[40, 7, 0, -1], width=40)
add("one-column", current=[1, 0])
add("no-columns", current=[0, -1], width=0)
add("no-rows", current=[], width=40000)
add("unsorted", current=RAGGED, sort=False, with_lengths=True)
add("out-of-range-current", current=[701, HUGE, -2, -HUGE, 2**40], width=700, in_range=False)
add("padded-rows", current=RAGGED, layouts={"scores": padded})
add("sliced", current=RAGGED, layouts={"scores": sliced}, index_layout=unaligned)
add("int32-strided-metadata", current=RAGGED, index_dtype=INT32, index_layout=stepped)
add("far-rows", current=[40, 0, 1100], topk=16, layouts={"scores": far_apart})
add("70000-rows", current=scattered(70000, 24), topk=8, size=Size.MEDIUM)
add("past-8m-tokens", current=[2**20 + 5, 300000], pattern="mixed", size=Size.PRODUCTION)
add("serving-128x128k", current=scattered(128, 16384), pattern="mixed", width=131072, size=Size.PRODUCTION)
add("serving-300x1m", current=scattered(300, 131072), pattern="mixed", size=Size.PRODUCTION)
add("serving-2k-rows", current=scattered(2048, 16384, 15000), pattern="mixed", size=Size.PRODUCTION)
