"""Cases of `index_topk_decode` and `index_topk_prefill`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import INT32, INT64
from ...ops.minimax_m3 import BLOCK_TOKENS, block_count
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, padded, permuted, sliced, unaligned
from ._score_rows import PATTERNS, score_rows
from ._shared import HUGE, ODD_METADATA, scattered, unwritten, vector


def decode(draw: Draw, *, blocks: Sequence[int], query_len: int = 1, **settings: Any) -> Arguments:
    """A request's last block holds one or two tokens, so its earlier rows see one block fewer."""
    lengths = [count and (count - 1) * BLOCK_TOKENS + 1 + index % 2 for index, count in enumerate(blocks)]
    seq_lens = vector(lengths, INT64).clamp(-HUGE, HUGE)
    visible = (seq_lens[:, None] - torch.arange(query_len).flip(0)).flatten()
    call = _call(draw, -(-visible // BLOCK_TOKENS), **settings)
    return call | {"seq_lens": torch.cat([seq_lens, vector([77])]).int(), "query_len": query_len}


def prefill(draw: Draw, *, blocks: Sequence[int], query_len: int = 1, **settings: Any) -> Arguments:
    candidates = vector(blocks).repeat_interleave(query_len)
    return _call(draw, candidates, **settings) | {"num_valid_pages": torch.cat([candidates, vector([1])])}


def _call(
    draw: Draw,
    candidates: Tensor,
    *,
    pattern: str = "random",
    heads: int = 2,
    k: int = 16,
    max_seq_len: int | None = None,
    spare_columns: int = 0,
) -> Arguments:
    if max_seq_len is None:
        max_seq_len = max(candidates.tolist(), default=0) * BLOCK_TOKENS
    blocks = block_count(max_seq_len)
    score = score_rows(draw, pattern, candidates.clamp(max=blocks).repeat(heads), blocks + spare_columns)
    return {
        "score": score.unflatten(0, (heads, len(candidates))),
        "topk_idx": unwritten(heads, len(candidates), k, dtype=INT32),
        "max_seq_len": max_seq_len,
    }


add = case_table({"index_topk_decode": decode, "index_topk_prefill": prefill})
RAGGED = [70, 0, 17, 3]

for name in PATTERNS:
    add(name, pattern=name, blocks=[300, 64, 21, 9], heads=1)
    add(f"{name}-long", pattern=name, blocks=[4096, 1025, 2500, 1024], size=Size.MEDIUM)
for k in 1, 2, 3, 15, 17, 32, 33, 64:
    add(f"k{k}", k=k, blocks=[200, k + 1, k, k - 1], pattern="few-values", heads=1)
for k in 1, 64:
    add(f"k{k}-long", k=k, blocks=scattered(17, 3000, 900), pattern="mixed", heads=1, size=Size.MEDIUM)
for query_len in 3, 4, 7:
    add(f"query-len-{query_len}", query_len=query_len, blocks=[18, 1, 0], heads=1)
add("every-short-length", blocks=range(19), heads=1)
add("round-powers-of-two", blocks=[n + step for n in (32, 64, 128, 256, 512) for step in (-1, 0, 1)], heads=1)
add("three-heads", heads=3, blocks=RAGGED)
add("one-block", blocks=[1, 1], max_seq_len=2)
add("no-blocks", blocks=[0, 0])
add("no-rows", blocks=[], max_seq_len=1000)
add("wide-score", blocks=RAGGED, spare_columns=58)
add("1025-blocks", blocks=[1025, 1024], heads=1, pattern="ascending")
add("1m-bound-short-rows", blocks=RAGGED, max_seq_len=2**20, heads=1)
add("8200-blocks", blocks=[8200], heads=1, pattern="few-values")
add("past-1m-tokens", blocks=[8193, 16384, 8192, 20001, 5] * 4, pattern="mixed", heads=1, size=Size.MEDIUM)
add("16k-close-scores", blocks=[16384, 16383], pattern="close", size=Size.MEDIUM)
add("1100-requests", blocks=scattered(1100, 80), pattern="mixed", size=Size.MEDIUM)
add("70000-rows", blocks=scattered(17500, 24), query_len=4, heads=1, size=Size.MEDIUM)
add(
    "out-of-range-lengths",
    blocks=[21, HUGE, -1, -HUGE, 20],
    max_seq_len=2500,
    spare_columns=9,
    in_range=False,
)
add("sliced", blocks=RAGGED, layouts={"score": sliced, "topk_idx": sliced})
add("unaligned", blocks=[64, 20], layouts={"score": unaligned, "topk_idx": unaligned}, index_layout=unaligned)
add("output-slice", blocks=RAGGED, layouts={"score": padded, "topk_idx": padded})
add("int64-strided-metadata", blocks=RAGGED, **ODD_METADATA)
TOKEN_MAJOR = dict.fromkeys(["score", "topk_idx"], permuted(1, 0, 2))
add("token-major", blocks=RAGGED, layouts=TOKEN_MAJOR)
add("token-major-square", blocks=[40, 19], layouts=TOKEN_MAJOR)
add("far-heads", heads=3, blocks=[40, 19], layouts={"score": far_apart})
add("far-output", heads=3, blocks=[40, 19], layouts={"topk_idx": far_apart})
add("far-rows", blocks=[40, 19, 33], layouts={"score": permuted(1, 0, 2, within=far_apart)})
add("serving-32x128k", blocks=scattered(32, 1024, 900), heads=4, size=Size.PRODUCTION)
add("serving-256x512k", blocks=scattered(256, 4096), heads=1, query_len=4, size=Size.PRODUCTION)
add("serving-8k-rows", blocks=scattered(8192, 1024, 960), heads=1, size=Size.PRODUCTION)
