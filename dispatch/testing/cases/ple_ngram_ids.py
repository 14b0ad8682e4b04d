"""Cases of `ple_ngram_ids`."""

from collections.abc import Sequence

import torch

from ...arguments import INT32, INT64
from .._case import Arguments, Size, case_table
from .._draw import Draw
from ..layouts import far_apart, permuted, sliced, stepped
from ._shared import ODD_METADATA, scattered, starts_of, unwritten, vector

VOCABULARY = 248_320


def build(
    draw: Draw,
    *,
    counts: Sequence[int] = (5, 1, 0, 11, 2),
    padding: int = 0,
    spare_rows: int = 1,
    context: int = 2,
    heads: int = 8,
    eos: int = 7,
    eos_share: float = 0.2,
    ids: tuple[int, int] = (0, VOCABULARY),
    multipliers: int = 2**45,
    sizes: Sequence[int] = (),
    shape: Sequence[int] = (-1,),
    given_output: bool = False,
) -> Arguments:
    """The context has `spare_rows` more rows than there are requests."""

    def tokens(*shape: int) -> torch.Tensor:
        values = draw.integers(*ids, *shape).masked_fill(draw.uniform(0, 1, *shape) < eos_share, eos)
        return values.to(INT32 if max(-ids[0], ids[1], abs(eos)) < 2**31 else INT64)

    count, columns = sum(counts) + padding, context * heads
    table_sizes = vector(sizes, INT64) if sizes else 20_000_003 + 2 * torch.arange(columns)
    return {
        "input_ids": tokens(count).view(*shape),
        "query_start_loc": starts_of(counts),
        "ngram_context": tokens(len(counts) + spare_rows, context),
        "layer_multipliers": draw.integers(-multipliers, multipliers, context + 1) | 1,
        "ngram_heads_vocab_sizes": table_sizes,
        "ngram_heads_offsets": table_sizes.cumsum(0) - table_sizes,
        "eos_token_id": eos,
        "heads_per_ngram": heads,
        "output": unwritten(count, columns, dtype=INT64) if given_output else None,
    }


add = case_table({"ple_ngram_ids": build})

add("ragged")
add("one-token", counts=[1])
add("no-tokens", counts=[0, 0])
add("no-requests", counts=[])
add("only-padding", counts=[], padding=3)
add("padding", counts=[3, 1], padding=5)
add("padding-after-empty-request", counts=[4, 0], padding=3)
add("empty-requests", counts=[0, 0, 2, *[0] * 40, 1, 3])
for requests in 16, 17:
    add(
        f"{requests}-requests",
        counts=[1] * requests,
        captured_with={"query_start_loc": [0, *[requests] * requests]},
    )
add("three-search-rounds", counts=[int(request % 15 == 2) for request in range(258)])
add("no-eos", eos_share=0)
add("mostly-eos", eos_share=0.7)
add("one-earlier-token", context=1, heads=1)
add("long-context", context=5, heads=3)
add("wrapping-products", multipliers=2**63 - 1)
add("wide-ids", ids=(-(2**62), 2**62), eos=-(2**40))
add(
    "extreme-sizes",
    multipliers=2**63 - 1,
    sizes=[1, 2, 3, 2**31 - 1, 2**31, 2**32 + 1, 2**61, 2**62 - 57] * 2,
)
add("size-below-one", sizes=[0, -5, 9, 11] * 4, in_range=False)
add("matrix-of-ids", counts=[6, 6], shape=(3, 4), layouts={"input_ids": permuted(1, 0)})
add("odd-metadata", **ODD_METADATA)
add("int32-tables", multipliers=2**30, index_dtype=INT32, index_layout=sliced)
add("transposed-output", counts=[9, 7], given_output=True, layouts={"output": permuted(1, 0)})
add("stepped-output", given_output=True, layouts={"output": stepped})
add("far-context", counts=[1, 2, 1], spare_rows=0, layouts={"ngram_context": far_apart})
add("many-requests", counts=scattered(5000, 3), padding=9, size=Size.MEDIUM)
add("serving-decode", counts=[1] * 256, size=Size.PRODUCTION)
add("serving-prefill", counts=[9000, 1, 4097, 3286], size=Size.PRODUCTION)
