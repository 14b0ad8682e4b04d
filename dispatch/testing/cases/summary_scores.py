"""Cases of the Step5 scorers and of the prefill select, which read paged FP8 keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import FP8, INT64, UINT8
from ...ops.step5 import CHANNELS, REGION_TOKENS, SCORED_HEADS
from .._case import Arguments, Size, case_table
from .._draw import Draw, cast_to
from ..layouts import Layout, far_apart, packed, padded, permuted, pooled, sliced, stepped, unaligned
from ._shared import HUGE, ODD_METADATA, filled_entries, page_table, scattered, spoil_pages, starts_of, vector

_FP8_NAN = 0x7F


def _vectors(draw: Draw, values: str, *shape: int) -> Tensor:
    if values == "whole":
        return draw.among([-1, 0, 0, 0, 0, 0, 0, 1], *shape).to(FP8)
    if values == "every-byte":
        codes = draw.integers(0, 256, *shape, dtype=UINT8)
        return codes.where(codes & _FP8_NAN != _FP8_NAN, 0).view(FP8)
    if values == "dominated":
        # Each small product is lost on a short accumulator that holds the large one.
        small = draw.uniform(0.25, 1, *shape)
        small[..., 0] = 128
        return small.to(FP8)
    return cast_to(draw.normal(*shape, scale=2**-7 if values == "subnormal" else 1), FP8)


def _weights(draw: Draw, values: str, *shape: int) -> Tensor:
    return draw.among([-1, 0.5, 1, 2], *shape) if values == "whole" else draw.uniform(-0.5, 1, *shape)


def _paged_keys(
    draw: Draw,
    counts: Sequence[int],
    values: str,
    page: int,
    width: int = CHANNELS,
    *,
    columns: int | None = None,
    shares: Mapping[int, tuple[int, int]] | None = None,
    pool: int | None = None,
    bad_pages: bool = False,
    no_pages: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The table, the bytes of the keys, and which keys a request holds. The others are NaN."""
    used = [-(-count // page) for count in counts]
    columns = max(used) if columns is None else columns
    table, pages = page_table(draw, used, columns, shares, pool)
    filled = filled_entries(table, counts, pages, page)
    keys = _vectors(draw, values, pages, page, width).view(UINT8).masked_fill_(~filled[..., None], _FP8_NAN)
    if bad_pages:
        spoil_pages(table, pages)
    kept = slice(0 if no_pages else pages)
    return table, keys[kept], filled[kept]


def _summary_call(
    draw: Draw,
    lengths: Sequence[int],
    tokens: int,
    *,
    groups: int = 1,
    page: int = 8,
    capacity: int | None = None,
    values: str = "normal",
    claimed_lengths: Sequence[int] | None = None,
    **paging: Any,
) -> Arguments:
    regions = [-(-length // REGION_TOKENS) for length in lengths]
    table, mean, _ = _paged_keys(draw, [*regions, 1], values, page, **paging)
    return {
        "query": _vectors(draw, values, tokens, groups, SCORED_HEADS, CHANNELS),
        "weights": _weights(draw, values, tokens, groups, SCORED_HEADS),
        "mean": mean,
        "block_table": table,
        "seq_lens": vector([*(claimed_lengths or lengths), 1]),
        "capacity": capacity or max([*regions, 1]),
    }


def decode(
    draw: Draw,
    *,
    lengths: Sequence[int] = (1100, 0, 513, 9),
    query_len: int = 1,
    groups: int = 1,
    inactive: Sequence[int] = (),
    **settings: Any,
) -> Arguments:
    tokens = len(lengths) * query_len
    slots = torch.arange(tokens + 1).index_fill_(0, vector(inactive, INT64), -1)
    call = _summary_call(draw, lengths, tokens, groups=groups, **settings)
    return call | {"slots": slots, "row_groups": groups, "query_len": query_len}


def select(
    draw: Draw,
    *,
    lengths: Sequence[int] = (700, 0, 90),
    counts: Sequence[int] = (5, 0, 3),
    topk: int = 8,
    padding_rows: int = 0,
    starts: Sequence[int] | None = None,
    four_heads: slice = slice(0),
    **settings: Any,
) -> Arguments:
    """The tokens in `four_heads` have zero weights on their other heads, as norm-rope pads them."""
    call = _summary_call(draw, lengths, sum(counts) + padding_rows, **settings)
    call["weights"][four_heads, :, 4:] = 0
    return call | {"query_start_loc": starts_of(counts) if starts is None else vector(starts), "topk": topk}


def logits(
    draw: Draw,
    *,
    lengths: Sequence[int] = (150, 0, 65, 1),
    rows: int = 1,
    heads: int = 8,
    width: int = CHANNELS,
    page: int = 32,
    max_seq_len: int | None = None,
    row_steps: Sequence[int] | None = None,
    values: str = "normal",
    claimed_lengths: Sequence[int] | None = None,
    **paging: Any,
) -> Arguments:
    """With `row_steps`, each row has its own length, that much below its request's."""
    table, keys, filled = _paged_keys(draw, [*lengths, 1], values, page, width, **paging)
    scales = _weights(draw, values, *filled.shape).where(filled, math.nan)
    seq_lens = vector([*(claimed_lengths or lengths), 1])
    return {
        "q": _vectors(draw, values, len(lengths), rows, heads, width),
        "kv_fused": torch.cat([keys.flatten(1), scales.view(UINT8)], 1).unflatten(1, (page, 1, -1)),
        "weights": _weights(draw, values, len(lengths) * rows, heads),
        "block_tables": table,
        "seq_lens": seq_lens if row_steps is None else (seq_lens[:, None] - vector(row_steps)).clamp(min=0),
        "max_seq_len": max(lengths, default=0) if max_seq_len is None else max_seq_len,
    }


def _pages_apart(gap: int) -> Layout:
    def layout(shape: Sequence[int]) -> tuple[list[int], int]:
        page, *inner = packed(shape)[0]
        return [page + gap, *inner], 0

    return layout


add_decode = case_table({"summary_scores_decode": decode})
add_select = case_table({"summary_select_prefill": select})
add_logits = case_table({"paged_mqa_logits": logits})
add_summaries = case_table({"summary_scores_decode": decode, "summary_select_prefill": select})
add_all = case_table(
    {"summary_scores_decode": decode, "summary_select_prefill": select, "paged_mqa_logits": logits}
)
MEDIUM, PRODUCTION = {"size": Size.MEDIUM}, {"size": Size.PRODUCTION}

add_all("ragged")
add_all("whole-numbers", values="whole")
for values in "every-byte", "dominated", "subnormal":
    add_all(values, values=values)
add_all("page-2", page=2)
add_all("page-3", page=3)
for page in 1, 4, 12, 128:
    add_decode(f"page-{page}", page=page)
add_logits("page-128", page=128)
add_all("shared-pages", shares={2: (0, 1)})
add_all("int64-strided-metadata", **ODD_METADATA)
add_all("wide-table", columns=40)
add_all("short-table", columns=2, in_range=False)
add_all("no-table", columns=0, in_range=False)
add_all("no-pages", no_pages=True, in_range=False)
add_all("bad-pages", bad_pages=True, in_range=False)
add_all("bad-int64-pages", bad_pages=True, index_dtype=INT64, in_range=False)

for add, query, cache in (add_summaries, "query", "mean"), (add_logits, "q", "kv_fused"):
    add("pooled", layouts={cache: pooled, query: padded, "weights": padded})
    add("unaligned", layouts={cache: unaligned, query: sliced, "weights": sliced}, index_layout=unaligned)
    add("far-pages", layouts={cache: far_apart})
    add("far-queries", layouts={query: far_apart})
add_decode("word-page-stride", layouts={"mean": _pages_apart(4)})
add_logits("odd-page-stride", layouts={"kv_fused": _pages_apart(3)})

GROUP_MAJOR = {"query": permuted(1, 0, 2, 3), "weights": permuted(1, 0, 2)}
for groups in 3, 4:
    add_summaries(f"groups-{groups}", groups=groups, layouts=GROUP_MAJOR)
add_summaries("capacity-below-length", capacity=70)
add_summaries("capacity-1", capacity=1)
add_summaries("1m-capacity", capacity=2**17)

for query_len in 2, 3, 7:
    add_decode(f"query-len-{query_len}", query_len=query_len, lengths=[513, 0, query_len, 1])
add_decode("groups-4-query-len-4", groups=4, query_len=4, lengths=[515, 8], layouts=GROUP_MAJOR)
add_decode("groups-4-query-len-7", groups=4, query_len=7, lengths=[515, 8], layouts=GROUP_MAJOR)
add_decode("inactive", query_len=2, groups=2, inactive=[1, 2, 3, 4, 5], lengths=[300, 0, 600, 17])
add_decode("one-request", lengths=[5000])
add_decode("no-requests", lengths=[])
add_decode("70-requests", lengths=[700, *scattered(68, 9), 600], page=2)
add_decode("tile-edges", lengths=[504, 505, 512, 513, 1024, 1025])
add_decode("out-of-range-lengths", claimed_lengths=[HUGE, -HUGE, -1, -9], query_len=2, in_range=False)
add_decode("1100-requests", lengths=scattered(1100, 700), page=2, pool=500, **MEDIUM)
add_decode("512-requests", lengths=scattered(512, 300), groups=2, pool=500, **MEDIUM)
add_decode("300-rows-a-request", lengths=[3000, 900], groups=4, query_len=75, **MEDIUM)
add_decode("serving-32x128k", lengths=scattered(32, 2**17, 2**16), capacity=2**17, pool=4000, **PRODUCTION)
add_decode(
    "serving-speculative",
    lengths=scattered(48, 40_000),
    groups=4,
    query_len=7,
    page=2,
    pool=4000,
    layouts=GROUP_MAJOR | {"mean": pooled},
    **PRODUCTION,
)
add_decode("serving-one-long", lengths=[*scattered(15, 9000), 2**20], page=4, pool=4000, **PRODUCTION)

add_select("four-heads", four_heads=slice(None))
add_select("four-heads-whole-numbers", four_heads=slice(None), values="whole", exact=True)
add_select("four-heads-but-the-last", lengths=[600], counts=[37], four_heads=slice(36))
add_select("from-the-start", lengths=[40, 27], counts=[40, 2], topk=2)
add_select("block-edges", lengths=[530, 150, 99], counts=[8, 8, 1], groups=4, topk=3)
add_select("padding-rows", padding_rows=3)
add_select("rows-before-the-first", starts=[2, 5, 5, 8], in_range=False)
add_select("starts-past-the-rows", starts=[-3, 5, HUGE, HUGE], in_range=False)
add_select("out-of-range-lengths", claimed_lengths=[HUGE, 7, -20], in_range=False)
add_select("zeros-past-the-table-win", columns=1, values="whole", topk=16, exact=True, in_range=False)
add_select("no-requests", lengths=[], counts=[], padding_rows=2)
add_select("no-rows", counts=[0, 0, 0])
add_select("topk-1", topk=1)
add_select("topk-512", lengths=[4108], counts=[6], topk=512)
add_select("topk-1024", lengths=[12_000, 8200], counts=[40, 20], topk=1024, **MEDIUM)
add_select("300-requests", lengths=scattered(300, 400, 3), counts=scattered(300, 3), pool=100, **MEDIUM)
add_select(
    "windows-within-a-block",
    lengths=[900, 2000, 300],
    counts=[30, 41, 7],
    padding_rows=2,
    capacity=2**21,
    columns=2**18,
    **MEDIUM,
)
add_select("two-windows", lengths=[300, 99], counts=[30, 5], capacity=2**20, columns=2**17)
SERVING: dict[str, Any] = {"topk": 512, "pool": 4000, "size": Size.PRODUCTION}
add_select("serving-8k", lengths=[8192], counts=[8192], four_heads=slice(None), **SERVING)
add_select("serving-1m", lengths=[2**20], counts=[600], **SERVING)
add_select(
    "serving-mixed",
    lengths=[70_000, *scattered(20, 30_000, 100), 5000],
    counts=[700, *[1] * 20, 333],
    groups=4,
    page=2,
    capacity=2**17,
    columns=2**16,
    four_heads=slice(800),
    layouts=GROUP_MAJOR | {"mean": pooled},
    **SERVING,
)

for width, shapes in (128, [(4, 1), (8, 3), (32, 1), (64, 1)]), (256, [(4, 1), (4, 2), (16, 2), (64, 3)]):
    for heads, rows in shapes:
        add_logits(f"width-{width}-heads-{heads}-rows-{rows}", width=width, heads=heads, rows=rows, page=64)
    add_logits(f"width-{width}-row-lengths", width=width, heads=32, rows=5, row_steps=[70, 0, 1, 2, 200])
for page in 6, 32:
    add_logits(f"width-128-page-{page}", width=128, heads=32, page=page, values="whole", exact=True)
add_logits("width-128-unaligned", width=128, heads=64, layouts={"kv_fused": unaligned, "q": unaligned})
add_logits("transposed", rows=4, heads=4, layouts={"q": permuted(2, 1, 0, 3), "weights": permuted(1, 0)})
add_logits("stepped", rows=2, row_steps=[1, 0], layouts={"weights": stepped}, **ODD_METADATA)
add_logits("long-tails", rows=3, max_seq_len=3001)
add_logits("one-request-long-tail", lengths=[1030], max_seq_len=9000)
add_logits("lengths-past-the-width", max_seq_len=70)
add_logits("no-columns", max_seq_len=0)
add_logits("no-requests", lengths=[], max_seq_len=10)
add_logits("no-rows", rows=0)
add_logits("out-of-range-lengths", claimed_lengths=[HUGE, -HUGE, -1, 1], max_seq_len=200, in_range=False)
add_logits("1100-requests", lengths=scattered(1100, 100), rows=2, heads=4, pool=100, **MEDIUM)
add_logits("serving-prefill", lengths=scattered(2048, 4096), rows=2, heads=4, pool=500, **PRODUCTION)
add_logits("serving-32x16k", lengths=scattered(32, 2**14), max_seq_len=2**17, pool=1000, **PRODUCTION)
add_logits(
    "serving-deepseek",
    lengths=scattered(32, 2**15),
    rows=2,
    heads=64,
    width=128,
    page=64,
    row_steps=[1, 0],
    pool=1000,
    **PRODUCTION,
)
