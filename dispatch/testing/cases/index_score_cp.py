"""Cases of the context-parallel scorer, with every rank played on one device."""

from typing import Any

from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import permuted, sliced
from ..virtual_ranks import VirtualRanks
from ._shared import HUGE, ODD_METADATA, scattered
from .index_score import SERVING, decode, sharing


def across_ranks(draw: Draw, *, ranks: int = 4, **settings: Any) -> Arguments:
    return decode(draw, **settings) | {"handle": VirtualRanks(ranks)}


add = case_table({"index_score_push_cp": across_ranks})

add("4-ranks")
add("3-ranks-2-heads-each", ranks=3, heads=6, query_len=3, cache="fp8", forced=(2, 2), lengths=[1700, 0, 130])
add("2-ranks-bf16", ranks=2, heads=2, query_len=1, cache="bf16", query="bf16", forced=(0, 1))
add("1-rank", ranks=1, lengths=[300, 129])
add("fewer-blocks-than-ranks", lengths=[130, 2])
add("last-block-on-each-rank", lengths=[515, 642, 770, 897])
add("shared-prefix", **sharing([3], 6))
add("no-requests", lengths=[], max_seq_len=256)
add("loose-bounds", lengths=[300, 129], max_seq_len=2**16, spare=3)
add("token-major-output", lengths=[700, 129], layouts={"score": permuted(1, 0, 2), "q_idx": sliced})
add("int64-strided-metadata", lengths=[700, 129], **ODD_METADATA)
add("out-of-range-pages", lengths=[300] * 5, bad_pages=True, in_range=False)
add("out-of-range-lengths", lengths=[300] * 4, claimed_lengths=[385, HUGE, -1, -HUGE], in_range=False)
add("70-requests", lengths=scattered(70, 2300), pool=50, size=Size.MEDIUM)
add("serving-32x128k", lengths=scattered(32, 2**17, 10**5), **SERVING)
