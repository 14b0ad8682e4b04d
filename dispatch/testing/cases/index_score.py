"""Cases of the MiniMax-M3 scorers and of the fused selects, which take the same inputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ...arguments import BF16, FP8, FP32, INT32
from ...ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, block_count
from .._case import Arguments, Size, case_table
from .._draw import Draw, cast_to
from ..layouts import far_apart, padded, permuted, pooled, sliced, unaligned
from ._index_cache import FORMATS, index_cache
from ._shared import (
    HUGE,
    ODD_METADATA,
    filled_entries,
    page_table,
    scattered,
    spoil_pages,
    starts_of,
    unwritten,
    vector,
)

QUERIES = {"fp8": FP8, "bf16": BF16}
RAGGED = (2200, 129, 0, 386)
_NEWEST_TOKENS = 8


def decode(draw: Draw, *, lengths: Sequence[int] = RAGGED, query_len: int = 4, **settings: Any) -> Arguments:
    return _call(draw, lengths, len(lengths) * query_len, **settings) | {"query_len": query_len}


def prefill(
    draw: Draw,
    *,
    lengths: Sequence[int] = RAGGED,
    query_len: int | Sequence[int] = 5,
    padding_rows: int = 0,
    max_query_len: int | None = None,
    starts: Sequence[int] | None = None,
    **settings: Any,
) -> Arguments:
    counts = [min(query_len, length) for length in lengths] if isinstance(query_len, int) else query_len
    return _call(draw, lengths, sum(counts) + padding_rows, **settings) | {
        "cu_seqlens_q": starts_of(counts) if starts is None else vector(starts),
        "max_query_len": max(counts, default=0) if max_query_len is None else max_query_len,
    }


def _call(
    draw: Draw,
    lengths: Sequence[int],
    rows: int,
    *,
    k: int | None = None,
    heads: int = 4,
    cache: str = "nvfp4",
    query: str = "fp8",
    keys: str = "normal",
    forced: tuple[int, int] = (0, 0),
    max_seq_len: int | None = None,
    spare: int = 0,
    shares: Mapping[int, tuple[int, int]] | None = None,
    pool: int | None = None,
    bad_pages: bool = False,
    claimed_lengths: Sequence[int] | None = None,
    query_scale: float = 1.0,
) -> Arguments:
    """`forced` is `init_blocks` and `local_blocks`. `spare` lengthens all that may be longer than needed."""
    max_seq_len = max(lengths, default=0) if max_seq_len is None else max_seq_len
    columns, lengths = block_count(max_seq_len) + spare, [*lengths, *[1] * spare]
    table, pages = page_table(draw, [block_count(length) for length in lengths], columns, shares, pool)
    filled = filled_entries(table, lengths, pages, BLOCK_TOKENS)
    # The newest keys are larger, so that one which a row must not see yet is likely to win its block.
    older = filled_entries(table, [length - _NEWEST_TOKENS for length in lengths], pages, BLOCK_TOKENS)
    queries = draw.normal(rows, heads, KEY_WIDTH, scale=query_scale)
    queries = -queries.abs() if keys == "positive" else (queries / 3).round() if keys == "whole" else queries
    if bad_pages:
        spoil_pages(table, pages)
    if k is None:
        output = {"score": unwritten(heads, rows, columns, dtype=FP32)}
    else:
        output = {"topk_idx": unwritten(heads, rows, k, dtype=INT32)}
    return output | {
        "q_idx": cast_to(queries, QUERIES[query]),
        "index_cache": index_cache(draw, cache, keys, filled, torch.where(older, 1.0, 3.0)),
        "block_table": table,
        "seq_lens": vector(claimed_lengths or lengths),
        "init_blocks": forced[0],
        "local_blocks": forced[1],
        "max_seq_len": max_seq_len,
    }


def sharing(group_sizes: Sequence[int], blocks: int) -> dict[str, Any]:
    """Groups that share a prefix, interleaved. Members leave it at different blocks, or end inside it."""
    members = sorted((member, group) for group, size in enumerate(group_sizes) for member in range(size))
    lengths, shares = [], {}
    for request, (member, group) in enumerate(members):
        lengths.append(blocks * BLOCK_TOKENS - (member * 67 + group) % min(300, blocks * BLOCK_TOKENS))
        if member:
            shares[request] = group, (blocks - 1, blocks, max(1, blocks // 2), blocks - 1)[member % 4]
    return {"lengths": lengths, "shares": shares}


def same_row(lengths: Sequence[int]) -> dict[str, Any]:
    """Every table row is that of the first request, which is the longest."""
    return {"lengths": lengths, "shares": dict.fromkeys(range(1, len(lengths)), (0, block_count(lengths[0])))}


BUILDERS: dict[str, Callable[..., Arguments]] = {
    "index_score_decode": decode,
    "index_select_decode": partial(decode, k=16),
    "index_score_prefill": prefill,
    "index_select_prefill": partial(prefill, k=16),
}
add, add_score, add_select, add_decode, add_prefill, add_score_decode, add_score_prefill = (
    case_table({op: build for op, build in BUILDERS.items() if word in op})
    for word in ("index", "score", "select", "decode", "prefill", "score_decode", "score_prefill")
)

# Formats and values.
for cache in FORMATS:
    for query in QUERIES:
        add(f"{cache}-cache-{query}-query", cache=cache, query=query)
    native = {"cache": cache, "query": "bf16" if cache == "bf16" else "fp8"}
    add_score(f"{cache}-negative-scores", keys="positive", lengths=[300, 129], **native)
    add_score(f"{cache}-subnormal-keys", keys="subnormal", lengths=[300, 129], **native)
    add_score(f"{cache}-nan-keys", keys="some-nan", lengths=[700, 129], **native)
    add_score(f"{cache}-pooled", lengths=[300, 129], layouts={"index_cache": pooled}, **native)
    add_score(f"{cache}-far-pages", lengths=[256, 130], layouts={"index_cache": far_apart}, **native)
    add_decode(f"{cache}-shared-prefix", query_len=1, **sharing([5, 1, 2], 4), **native)
    add(f"{cache}-out-of-range-pages", lengths=[300] * 5, bad_pages=True, in_range=False, **native)
for query in QUERIES:
    for keys in "saturating", "negative-scales":
        add_score(f"nvfp4-{keys}-{query}-query", keys=keys, query=query, lengths=[300, 129])
add_score("nvfp4-subnormal-keys-bf16-query", keys="subnormal", query="bf16", lengths=[300, 129])
add_score("fp8-saturating", cache="fp8", keys="saturating", query_scale=300, lengths=[300, 129])
add_score("fp8-2-heads", cache="fp8", heads=2, forced=(1, 1), lengths=[700, 0, 129])
add_score("subnormal-queries", query_scale=2**-8, lengths=[300, 129])
for cache in "nvfp4", "fp8":
    add_score(f"{cache}-huge-bf16-queries", cache=cache, query="bf16", query_scale=1e9, lengths=[300])
    add_score(f"{cache}-tiny-bf16-queries", cache=cache, query="bf16", query_scale=1e-12, lengths=[300])
add_select("tied-scores", keys="whole", exact=True, lengths=[3000, 300])
add_select("all-scores-zero", query_scale=0, keys="positive", forced=(1, 1), lengths=[2500])
for k in 1, 5, 64:
    add_select(f"k{k}", k=k, forced=(0, k // 5), lengths=[(k + 3) * BLOCK_TOKENS, 130])

# Forced blocks and lengths.
for forced in (0, 1), (1, 2), (2, 2), (3, 0):
    add(f"init-{forced[0]}-local-{forced[1]}", forced=forced, lengths=[2200, 257, 130, 2])
add("all-forced", forced=(HUGE, HUGE), lengths=[300, 129])
add("more-forced-than-k", forced=(10, 9), lengths=[2700])
add_score("round-a-page", lengths=[1, 2, 3, 4, 127, 128, 129, 130, 131, 132, 256, 257])
add("no-requests", lengths=[], max_seq_len=256)
add("only-padding", lengths=[0, 0], max_seq_len=256)
add("no-blocks", lengths=[0])
add("longer-metadata", spare=3, forced=(0, 1))
add("1m-bound-short-requests", lengths=[300, 129], max_seq_len=2**20)
add("out-of-range-lengths", lengths=[300] * 5, claimed_lengths=[385, 300, HUGE, -1, -HUGE], in_range=False)
add_decode("padding-request", lengths=[300, 0], query_len=2)
add_decode("single-token", query_len=1, forced=(0, 1))
add_decode("single-token-unforced", query_len=1, lengths=[1, 128, 129, 0, 2049])
add("past-1m-tokens", lengths=[2**20 + 200], pool=40, size=Size.PRODUCTION)
add("1030-blocks", lengths=[1030 * BLOCK_TOKENS - 5], pool=40, cache="fp8", size=Size.MEDIUM)

# Heads and rows.
for heads, query_len in (1, 1), (2, 1), (1, 3), (3, 5), (6, 3), (4, 8), (6, 7), (8, 8), (5, 14), (3, 50):
    add_score_decode(
        f"{heads}-heads-{query_len}-tokens", heads=heads, query_len=query_len, lengths=[386, 2, 129]
    )
add_decode("3-heads-7-tokens-local", heads=3, query_len=7, forced=(1, 1), cache="fp8")
add_score_decode("1-head-140-tokens", heads=1, query_len=140, forced=(1, 1), lengths=[390, 100])
for heads in 1, 2, 3, 6:
    add_prefill(f"{heads}-heads", heads=heads, lengths=[2200, 140], query_len=[3, 14])
add_score_prefill("whole-prompts", lengths=[260, 1, 128], query_len=[260, 1, 128])
add_score_prefill("chunks-across-pages", lengths=[400, 300, 0, 257], query_len=[150, 0, 0, 2], forced=(1, 2))
add_prefill("ragged-chunks", lengths=[2180, 300, 40, 9], query_len=[7, 0, 1, 9], forced=(0, 1))
add_prefill("padding-rows", padding_rows=3)
add_prefill("only-padding-rows", lengths=[], padding_rows=2, max_seq_len=256)
add_prefill("loose-query-bound", lengths=[300, 129], max_query_len=1000)
add_prefill("rows-past-the-end", lengths=[300, 200], starts=[0, 5, 10, 4000], spare=1, in_range=False)
add_prefill(
    "one-request-of-four",
    lengths=[300, 0, 0, 0],
    query_len=4,
    captured_with={"cu_seqlens_q": [0, 1, 2, 3, 4], "seq_lens": [9] * 4},
)
add_prefill(
    "long-chunks", lengths=[3000, 700, 2500], query_len=[515, 700, 129], forced=(1, 2), size=Size.MEDIUM
)

# Batches, and the prefixes that they share.
add("same-row-other-lengths", forced=(0, 1), **same_row([700, 700, 641, 640, 130, 3, 0]))
add_decode("same-row-unforced", query_len=1, **same_row([520, 519, 400, 385, 384, 1]))
add_decode("20-sharers", query_len=1, heads=1, **sharing([20], 3))
add_decode("sharers-with-drafts", forced=(1, 1), **sharing([3, 2], 5))
for query_len in 1, 4:
    add_decode(
        f"shared-groups-{query_len}-tokens",
        query_len=query_len,
        size=Size.MEDIUM,
        **sharing([20, 1, 9, 2, 1, 3, 17], 20),
    )
add_decode("300-sharers", query_len=1, forced=(0, 1), size=Size.MEDIUM, **sharing([257, 1, 42], 3))
add_decode("pages-shared-at-random", lengths=scattered(12, 2600), pool=3, query_len=1, size=Size.MEDIUM)
add_score_decode("33-requests", lengths=scattered(33, 200), query_len=1)
for requests, longest in (70, 2300), (260, 400), (1030, 200):
    add(f"{requests}-requests", lengths=scattered(requests, longest), query_len=1, pool=50, size=Size.MEDIUM)

# Layouts.
SHORT = {"lengths": [300, 129]}
OUTPUTS = "score", "topk_idx"
for query in QUERIES:
    add_score(f"sliced-{query}-query", query=query, layouts={"q_idx": sliced}, **SHORT)
add("unaligned", layouts=dict.fromkeys(["q_idx", *OUTPUTS], unaligned), index_layout=unaligned, **SHORT)
add("head-major-query", layouts={"q_idx": permuted(1, 0, 2, within=padded)}, **SHORT)
add("sliced-output", layouts=dict.fromkeys(OUTPUTS, sliced), index_layout=sliced, **SHORT)
add("token-major-output", layouts=dict.fromkeys(OUTPUTS, permuted(1, 0, 2)), **SHORT)
add(
    "token-major-square-output", layouts=dict.fromkeys(OUTPUTS, permuted(1, 0, 2)), lengths=[300], query_len=4
)
add("int64-strided-metadata", forced=(0, 1), **ODD_METADATA)
add_score("column-major-table", layouts={"block_table": permuted(1, 0)}, **SHORT)
for cache in "fp8", "bf16":
    add_score(f"{cache}-sliced-cache", cache=cache, query=cache, layouts={"index_cache": sliced}, **SHORT)
add_score("fp8-token-major-cache", cache="fp8", layouts={"index_cache": permuted(1, 0, 2)}, **SHORT)
add_score("far-queries", layouts={"q_idx": far_apart}, **SHORT)
add_select("far-pages", layouts={"index_cache": far_apart}, lengths=[256, 200, 130])
add_score("far-score-rows", layouts={"score": permuted(1, 0, 2, within=far_apart)}, **SHORT)
add_score("far-score-heads", layouts={"score": far_apart}, **SHORT)

# Serving.
SERVING = {"forced": (0, 1), "pool": 600, "size": Size.PRODUCTION}
for cache in FORMATS:
    native = {"cache": cache, "query": "bf16" if cache == "bf16" else "fp8"}
    add_decode(
        f"serving-{cache}-32x128k", lengths=scattered(32, 2**17, 10**5), query_len=1, **native, **SERVING
    )
    add_prefill(
        f"serving-{cache}-4k-at-64k", lengths=[2**16, 5000], query_len=[3500, 596], **native, **SERVING
    )
for heads in 1, 2:
    add_decode(f"serving-{heads}-heads", heads=heads, lengths=scattered(64, 2**15), query_len=1, **SERVING)
    add_prefill(
        f"serving-{heads}-heads", heads=heads, lengths=[9000, 8200], query_len=[8192, 8192], **SERVING
    )
add_decode("serving-256x9k-drafts", lengths=scattered(256, 9500, 8000), **SERVING)
add_decode("serving-1x512k", lengths=[2**19], query_len=8, **SERVING)
add_decode("serving-shared-64k", query_len=1, forced=(0, 1), size=Size.PRODUCTION, **sharing([3, 2], 512))
add_decode("serving-16-on-one-row", query_len=1, **same_row([2**17, *scattered(15, 2**17, 10**5)]), **SERVING)
