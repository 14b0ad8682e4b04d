"""The Step5 indexer: pool each region of 8 tokens into an FP8 summary, and keep the best regions.

Sizes: T tokens, G groups, B requests, RP regions in a page.

| State | Tensor | Strides | Holds |
| --- | --- | --- | --- |
| `mean` | `[pages, RP, 256]` uint8 | (any, 256, 1) | each region's summary, as FP8 bytes with no scale |
| `ring` | `[rows, 512]` bfloat16 | (any, 1) | a recent token's key, then its gate logit `z` |

A token's slot is `page * 8 * RP + position % (8 * RP)`. A request owns `capacity` ring rows from its base,
and a token's row is `base + position % capacity`. It is active if its slot and its base are not negative.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .._declaration import declare
from ..arguments import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT32,
    INT64,
    MAX_SIZE,
    UINT8,
    ArgumentError,
    Limit,
    indices,
    reads,
    within,
    writes,
)
from ._ragged import has_first_start
from ._values import require_distinct, require_pages, require_starts, require_values

CHANNELS = 256
REGION_TOKENS = 8
SCORED_HEADS = 8
"""A group's heads are padded with zeros to at least this many."""
SCALE_BYTES = 4

Positive = Annotated[int, within(1)]
Columns = Annotated[int, within(1, MAX_SIZE)]
TopK = Annotated[int, within(1, 1024)]
NormWeight = Annotated[Tensor, reads("256", "query", FP32)]
SummariesOut = Annotated[Tensor, writes("_, _, 256", UINT8)]
RingOut = Annotated[Tensor, writes("_, 512", BF16)]
Summaries = Annotated[Tensor, reads("_, _, 256", UINT8)]
Queries = Annotated[Tensor, reads("T, G, 8, 256", FP8)]
HeadWeights = Annotated[Tensor, reads("T, G, 8", FP32)]
TokenVectors = Annotated[Tensor, reads("T, 1, 256", BF16, any_strides=True)]
PerToken = Annotated[Tensor, indices(">= T")]
Starts = Annotated[Tensor, indices("starts")]
RaggedLengths = Annotated[Tensor, indices(">= starts - 1")]

_SCORE_ROWS = Limit("query", "T * G")
_PLAN_WORDS = Limit("query_start_loc", "4 * starts")


class DecodeMetadata(NamedTuple):
    """What `topk_regions` and attention need beside the scores. Each vector has one entry per score row."""

    active: Tensor
    positions: Tensor
    """0 for an inactive token."""
    current: Tensor
    """The token's own region."""
    lengths: Tensor
    """`current + 1`: the number of valid score columns, before the limit of `capacity`."""
    block_table: Tensor
    topk_lengths: Tensor
    """`current` as int32."""
    schedule: None


def _check_page_layout(name: str, mean: Tensor, strides: tuple[int, ...]) -> None:
    pages, regions, _ = mean.shape
    if regions < 1 or (strides[1] != CHANNELS and regions > 1 and pages):
        raise ArgumentError(
            f"{name} has shape {list(mean.shape)} and strides {strides}, "
            "but a page must hold at least one summary, with strides (any, 256, 1)"
        )
    if regions * CHANNELS > MAX_SIZE:
        raise ArgumentError(
            f"{name} is too large: a page's size is {regions * CHANNELS}, but must be at most {MAX_SIZE}"
        )


def _summary_pages(mean: Tensor, mean_strides: tuple[int, ...]) -> None:
    _check_page_layout("mean", mean, mean_strides)


def _whole_heads(width: int, num_groups: int) -> None:
    if width == 0 or width % (CHANNELS * num_groups):
        raise ArgumentError(
            f"query is {width} wide, but must be a positive multiple of 256 × num_groups ({num_groups})"
        )


def _rope_table(max_position: int, rotated: int) -> None:
    if max_position < 1 or rotated % 2 or not 2 <= rotated <= CHANNELS:
        raise ArgumentError(
            f"cos_sin_cache has shape {[max_position, rotated]}, "
            "but must have a row and an even width from 2 to 256"
        )


def _fused_update(
    T: int,
    decode_cache: Tensor | None,
    decode_ring: Tensor | None,
    decode_z: Tensor | None,
    decode_slots: Tensor | None,
    decode_ring_base: Tensor | None,
    decode_ring_capacity: int | None,
) -> None:
    if (
        decode_cache is None
        or decode_ring is None
        or decode_z is None
        or decode_slots is None
        or decode_ring_base is None
        or decode_ring_capacity is None
    ):
        if (
            decode_cache
            is decode_ring
            is decode_z
            is decode_slots
            is decode_ring_base
            is decode_ring_capacity
        ):
            return  # One of them is None, so all are.
        values = decode_cache, decode_ring, decode_z, decode_slots, decode_ring_base, decode_ring_capacity
        names = "cache", "ring", "z", "slots", "ring_base", "ring_capacity"
        missing = [f"decode_{name}" for name, value in zip(names, values, strict=True) if value is None]
        raise ArgumentError(f"{', '.join(missing)} missing: give all decode_* arguments or none")
    _check_page_layout("decode_cache", decode_cache, decode_cache.stride())
    updated = decode_slots.shape[0]
    if updated > T:
        raise ArgumentError(f"decode_slots has {updated} entries, but there are only {T} tokens")
    if decode_z.shape[0] < updated:
        raise _too_few_rows("decode_z", decode_z, updated)
    if decode_ring_base.shape[0] < updated:
        raise _too_few_rows("decode_ring_base", decode_ring_base, updated)


def _too_few_rows(name: str, tensor: Tensor, updated: int) -> ArgumentError:
    return ArgumentError(
        f"{name} has shape {list(tensor.shape)}, but needs a row for each of {updated} decode_slots"
    )


def _decode_batch(T: int, G: int, row_groups: int, query_len: int) -> None:
    if row_groups != G:
        raise ArgumentError(f"row_groups is {row_groups}, but must equal the {G} groups of query")
    if T % query_len:
        raise ArgumentError(f"query_len is {query_len}, but must divide the {T} tokens of query")


def _prefill_table(block_table: Tensor, starts: int) -> None:
    if block_table.shape[0] < starts - 1:
        raise ArgumentError(
            f"block_table has shape {list(block_table.shape)}, "
            f"but needs a row for each of the {starts - 1} requests"
        )


def _mqa_heads(B: int, N: int, H: int, D: int) -> None:
    if D not in (128, 256) or H not in (4, 8, 16, 32, 64):
        raise ArgumentError(
            f"q has shape {[B, N, H, D]}, but must have 4, 8, 16, 32 or 64 heads of width 128 or 256"
        )


def _mqa_pages(kv_fused: Tensor, kv_fused_strides: tuple[int, ...], S: int, D: int) -> None:
    if S < 1 or (kv_fused_strides[1] != D + SCALE_BYTES and S > 1 and len(kv_fused)):
        raise ArgumentError(
            f"kv_fused has shape {list(kv_fused.shape)} and strides {kv_fused_strides}, "
            "but each page must be contiguous and hold at least one key"
        )


def _mqa_lengths(seq_lens: Tensor, B: int, N: int) -> None:
    shape = seq_lens.shape
    if not shape or shape[0] < B or shape[1:] not in ((), (N,)):
        raise ArgumentError(f"seq_lens has shape {list(shape)}, but must have [{B}] or [{B}, {N}]")


def _state_values(
    names: tuple[str, str], slots: Tensor, bases: Tensor, mean: Tensor, ring: Tensor, capacity: int
) -> None:
    bases = bases[: len(slots)]
    active = (slots >= 0) & (bases >= 0)
    require_values(names[0], slots, None, len(mean) * mean.shape[1] * REGION_TOKENS - 1, where=active)
    require_values(names[1], bases, None, len(ring) - capacity, where=active)


def _norm_rope_values(
    query: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    decode_cache: Tensor | None,
    decode_ring: Tensor,
    decode_slots: Tensor,
    decode_ring_base: Tensor,
    decode_ring_capacity: int,
) -> None:
    require_values("positions", positions[: len(query)], 0, len(cos_sin_cache) - 1)
    if decode_cache is not None:
        names = "decode_slots", "decode_ring_base"
        _state_values(names, decode_slots, decode_ring_base, decode_cache, decode_ring, decode_ring_capacity)
        bases = decode_ring_base[: len(decode_slots)]
        require_distinct("decode_ring_base", bases, (decode_slots >= 0) & (bases >= 0))


def _ragged_values(query_start_loc: Tensor, seq_lens: Tensor, rows: int) -> None:
    require_starts("query_start_loc", query_start_loc, rows)
    require_values("seq_lens", seq_lens[: len(query_start_loc) - 1], 0, None)


def _update_values(
    key: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    ring_base: Tensor,
    mean: Tensor,
    ring: Tensor,
    capacity: int,
) -> None:
    _ragged_values(query_start_loc, seq_lens, len(key))
    _state_values(("slots", "ring_base"), slots[: int(query_start_loc[-1])], ring_base, mean, ring, capacity)


def _decode_values(query: Tensor, seq_lens: Tensor, query_len: int) -> None:
    require_values("seq_lens", seq_lens[: len(query) // query_len], 0, None)


def _select_values(query: Tensor, query_start_loc: Tensor, seq_lens: Tensor) -> None:
    _ragged_values(query_start_loc, seq_lens, len(query))


def _mqa_values(
    q: Tensor, kv_fused: Tensor, block_tables: Tensor, seq_lens: Tensor, max_seq_len: int
) -> None:
    lengths = seq_lens[: len(q)]
    require_values("seq_lens", lengths, 0, None)
    if lengths.numel():
        longest = lengths.reshape(len(q), -1).amax(1).clamp(max=max_seq_len)
        require_pages("block_tables", block_tables, -(-longest // kv_fused.shape[1]), len(kv_fused))


def _topk_values(scores: Tensor, current: Tensor, topk_lengths: Tensor | None) -> None:
    rows, width = scores.shape
    require_values("current", current[:rows], -1, width)
    if topk_lengths is not None:
        require_values("topk_lengths", topk_lengths[:rows], current[:rows], current[:rows])


@declare(
    _whole_heads, _rope_table, _fused_update, Limit("weights", "T * (width // 256)"), values=_norm_rope_values
)
def indexer_norm_rope(
    query: Annotated[Tensor, reads("T, width", BF16, FP16)],
    key: Annotated[Tensor, reads("T, 256", "query")],
    weights: Annotated[Tensor, reads("T, width // 256", "query", FP32)],
    q_weight: NormWeight,
    k_weight: NormWeight,
    k_bias: NormWeight,
    cos_sin_cache: Annotated[Tensor, reads("max_position, rotated", "query", FP32)],
    positions: PerToken,
    eps: Annotated[float, within(0, math.inf)],
    zero_centered: bool,
    native_rope: bool = False,
    *,
    num_groups: Positive = 1,
    decode_cache: SummariesOut | None = None,
    decode_ring: RingOut | None = None,
    decode_z: Annotated[Tensor, reads("_, 256", "query")] | None = None,
    decode_slots: Annotated[Tensor, indices("_")] | None = None,
    decode_ring_base: Annotated[Tensor, indices("_")] | None = None,
    decode_ring_capacity: Annotated[int, within(REGION_TOKENS - 1)] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """RMS-normalise each query head, layer-normalise the key, rotate both, and scale the head weights.

    Returns `q` `[T, G, P, 256]` in FP8, `k` `[T, 1, 256]` and `w` `[T, G, P]` in fp32. `q` and `w` are stored
    group-major, with the H heads of a group padded by zeros to `P = max(H, 8)`. `zero_centered` adds 1 to
    `q_weight`. `native_rope` rounds each product of the rotation to the activation dtype.

    With the `decode_*` arguments, each active token among the first `len(decode_slots)` also updates the
    state: the last token of a region writes the summary, and any other its ring row. This allows one token
    per request at most; use `summary_update` for more.
    """
    tokens, width = query.shape
    heads = max(width // (CHANNELS * num_groups), SCORED_HEADS)
    group_major = heads * CHANNELS, heads * CHANNELS * tokens, CHANNELS, 1
    return (
        query.new_empty_strided((tokens, num_groups, heads, CHANNELS), group_major, dtype=FP8),
        query.new_empty(tokens, 1, CHANNELS),
        query.new_empty_strided((tokens, num_groups, heads), (heads, heads * tokens, 1), dtype=FP32),
    )


@declare(has_first_start, _summary_pages, values=_update_values)
def summary_update(
    key: TokenVectors,
    z: TokenVectors,
    slots: PerToken,
    query_start_loc: Starts,
    seq_lens: RaggedLengths,
    ring_base: PerToken,
    mean: SummariesOut,
    ring: RingOut,
    capacity: Annotated[int, within(REGION_TOKENS)],
) -> None:
    """Write the summary of each region that these tokens close, and keep the latest tokens in the ring.

    Request b owns the rows from `query_start_loc[b]` to the next entry, and `seq_lens` includes them.
    A summary is the average of its region's keys, weighted per channel by the softmax of `z`.
    Rejected drafts need no undo: restart at the first rejected position. Stepping back j positions needs
    a ring `capacity` of at least 7 + j.
    """


@declare(_decode_batch, _summary_pages, _SCORE_ROWS, values=_decode_values)
def summary_scores_decode(
    query: Queries,
    weights: HeadWeights,
    mean: Summaries,
    block_table: Annotated[Tensor, indices(">= T // query_len, _")],
    slots: PerToken,
    seq_lens: Annotated[Tensor, indices(">= T // query_len")],
    capacity: Columns,
    *,
    num_sms: Positive | None = None,
    row_groups: Positive = 1,
    query_len: Positive = 1,
) -> tuple[Tensor, DecodeMetadata]:
    """Score a request's summaries: the sum over heads of `weight * max(0, query · summary)`.

    Returns fp32 scores `[T * G, capacity]`, where row `t * G + g` is token t and group g, and their
    metadata. Columns from `metadata.lengths` on are unspecified. A region with no valid page scores 0.
    `seq_lens` is in tokens, and includes the `query_len` new ones. `capacity` is in regions. Only the sign
    of `slots` is used, and `num_sms` is a hint with no effect on results.
    """
    rows = query.shape[0] * row_groups
    scores = query.new_empty_strided((rows, capacity), ((capacity + 255) // 256 * 256, 1), dtype=FP32)
    active, positions, current, lengths, topk_lengths = [
        query.new_empty(rows, dtype=dtype) for dtype in (torch.bool, INT64, INT64, INT32, INT32)
    ]
    return scores, DecodeMetadata(active, positions, current, lengths, block_table, topk_lengths, None)


@declare(
    _mqa_heads,
    _mqa_pages,
    _mqa_lengths,
    Limit("q", "B * N"),
    Limit("kv_fused", "S * (D + 4)"),
    values=_mqa_values,
)
def paged_mqa_logits(
    q: Annotated[Tensor, reads("B, N, H, D", FP8)],
    kv_fused: Annotated[Tensor, reads("_, S, 1, D + 4", UINT8)],
    weights: Annotated[Tensor, reads("B * N, H", FP32, any_strides=True)],
    block_tables: Annotated[Tensor, indices(">= B, _")],
    seq_lens: Annotated[Tensor, indices("...")],
    max_seq_len: Annotated[int, within(0, MAX_SIZE)],
    *,
    schedule_meta: object = None,
) -> Tensor:
    """Score paged FP8 keys: `scale * sum over heads of weight * max(0, q · key)`.

    Returns fp32 `[B * N, max_seq_len]`. A page holds S keys of D bytes, then their S fp32 scales.
    `seq_lens` counts keys, for each request `[B]` or for each row `[B, N]`, with no causal offset. Keys past
    it, or past the table, get -inf. `schedule_meta` is ignored.
    """
    requests, rows, _, _ = q.shape
    return q.new_empty(requests * rows, max_seq_len, dtype=FP32)


@declare(values=_topk_values)
def topk_regions(
    scores: Annotated[Tensor, reads("T, _", FP32)],
    current: PerToken,
    topk: TopK,
    *,
    topk_lengths: PerToken | None = None,
    sort: bool = True,
) -> Tensor:
    """Choose each row's `k = min(topk, width)` best regions below `current`. Returns int64 `[rows, k + 1]`.

    A row is -1 for each region that it lacks, the chosen regions in ascending order, then `current`.
    The choice is exact, and ties go to the lower region. With `sort=False` the chosen ones may come in any
    order. `topk_lengths` must equal `current`.
    """
    rows, width = scores.shape
    return scores.new_empty(rows, min(topk, width) + 1, dtype=INT64)


@declare(has_first_start, _summary_pages, _prefill_table, _SCORE_ROWS, _PLAN_WORDS, values=_select_values)
def summary_select_prefill(
    query: Queries,
    weights: HeadWeights,
    mean: Summaries,
    block_table: Annotated[Tensor, indices("_, _")],
    query_start_loc: Starts,
    seq_lens: RaggedLengths,
    capacity: Columns,
    topk: TopK,
) -> Tensor:
    """`summary_scores_decode`, then `topk_regions`, for ragged rows whose summaries are stored already.

    Returns int64 `[T * G, min(topk, capacity) + 1]`. A row that no request owns is `[-1, ..., -1, 0]`.
    """
    tokens, groups, _, _ = query.shape
    return query.new_empty(tokens * groups, min(topk, capacity) + 1, dtype=INT64)
