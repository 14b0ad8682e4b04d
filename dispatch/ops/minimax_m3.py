"""The MiniMax-M3 indexer: score each 128-token block of cached keys, and keep the best blocks.

One block is one cache page, and all heads share one 128-wide key per token. Sizes: T query rows,
H heads, R requests, M = ceil(max_seq_len / 128) blocks. Every op writes in place.

| Cache | Tensor | Strides | Key of token t, dimension d |
| --- | --- | --- | --- |
| bf16 | `[pages, 128, 128]` bfloat16 | (any, any, 1) | the element |
| FP8 | `[pages, 128, 128]` float8_e4m3fn | (any, any, 1) | the element, with no scale |
| NVFP4 | `[pages, 128, 72]` uint8 | (P, 72, 1) | `code * scale`, rounded to FP8 |

An NVFP4 page's shape only gives its size, 9216 bytes. P is at least that, and both P and the address are
multiples of 16. Byte `64 * t + d // 2` holds the 4-bit code, in its low half for an even d: a sign bit above
an index into (0, 0.5, 1, 1.5, 2, 3, 4, 6). Byte `8192 + 8 * t + d // 16` holds the FP8 scale, which is the
largest magnitude of those 16 dimensions over 6.
"""

from typing import Annotated, TypeVar

from torch import Tensor, dtype

from .._declaration import declare
from ..arguments import (
    BF16,
    FP8,
    FP32,
    INT32,
    INT64,
    UINT8,
    ArgumentError,
    Limit,
    indices,
    reads,
    within,
    writes,
)
from ._values import require_distinct, require_pages, require_starts, require_values

BLOCK_TOKENS = 128
KEY_WIDTH = 128
NVFP4_TOKEN_BYTES = 72
NVFP4_GROUP = 16
"""This many dimensions share one scale."""
NVFP4_CODE_BYTES = BLOCK_TOKENS * KEY_WIDTH // 2
"""A page holds all its codes first, then all its scales."""
NVFP4_PAGE_BYTES = BLOCK_TOKENS * NVFP4_TOKEN_BYTES
INITIAL_SCORE = 1e30
LOCAL_SCORE = 1e29
MAX_TOPK = 64

_M = "(max_seq_len + 127) // 128"
Count = Annotated[int, within(0)]
QueryLen = Annotated[int, within(1)]
Queries = Annotated[Tensor, reads("T, H, 128", FP8, BF16)]
Cache = Annotated[Tensor, reads("pages, 128, width", UINT8, FP8, BF16)]
ScoresOut = Annotated[Tensor, writes(f"H, T, >= {_M}", FP32)]
Scores = Annotated[Tensor, reads(f"H, T, >= {_M}", FP32)]
BlocksOut = Annotated[Tensor, writes("H, T, k", INT32, INT64)]
DecodeTable = Annotated[Tensor, indices(f">= T // query_len, >= {_M}")]
DecodeLengths = Annotated[Tensor, indices(">= T // query_len")]
PrefillTable = Annotated[Tensor, indices(f"table_rows, >= {_M}")]
PrefillStarts = Annotated[Tensor, indices("starts")]
PrefillLengths = Annotated[Tensor, indices(">= starts - 1")]

# A launch grid's second axis holds 65535 programs: one for each head, or for 64 of a request's vectors.
_HEADS = Limit("topk_idx", "H", 65535)
_REQUEST_VECTORS = Limit("q_idx", "H * query_len", 64 * 65535)
_VECTORS = Limit("q_idx", "T * H")


Tokens = TypeVar("Tokens", int, Tensor)


def block_count(tokens: Tokens) -> Tokens:
    return -(-tokens // BLOCK_TOKENS)


def _cache_format(
    index_cache: Tensor,
    index_cache_dtype: dtype,
    index_cache_strides: tuple[int, ...],
    pages: int,
    width: int,
) -> None:
    if index_cache_dtype is not UINT8:
        if width != KEY_WIDTH:
            raise ArgumentError(
                f"index_cache has shape {list(index_cache.shape)}, "
                f"but a {index_cache_dtype} cache must have [pages, 128, 128]"
            )
        return
    if width != NVFP4_TOKEN_BYTES:
        raise ArgumentError(
            f"index_cache has shape {list(index_cache.shape)}, but a uint8 cache is NVFP4 and must have "
            "[pages, 128, 72]; pass an FP8 cache as .view(torch.float8_e4m3fn)"
        )
    page_stride, token_stride, _ = index_cache_strides
    if token_stride != width or (pages > 1 and (page_stride < NVFP4_PAGE_BYTES or page_stride % 16)):
        raise ArgumentError(
            f"index_cache has strides {index_cache_strides}, but an NVFP4 cache must have (P, 72, 1), "
            f"with P a multiple of 16 and at least {NVFP4_PAGE_BYTES}"
        )
    if misalignment := index_cache.data_ptr() % 16:
        raise ArgumentError(
            f"index_cache starts {misalignment} bytes past a multiple of 16, "
            "but an NVFP4 cache must be 16-byte aligned"
        )


def _whole_requests(T: int, query_len: int) -> None:
    if T % query_len:
        raise ArgumentError(f"query_len is {query_len}, but must divide the {T} query rows")


def _prefill_batch(starts: int, table_rows: int) -> None:
    if starts < 1:
        raise ArgumentError("cu_seqlens_q is empty, but must have one entry more than there are requests")
    if table_rows < starts - 1:
        raise ArgumentError(
            f"block_table has {table_rows} rows, but must have one for each of the {starts - 1} requests"
        )


def _topk_width(k: int) -> None:
    if not 1 <= k <= MAX_TOPK:
        raise ArgumentError(f"topk_idx is {k} wide, but must be from 1 to {MAX_TOPK} wide")


def _slot_values(index_cache: Tensor, slot_mapping: Tensor, index_k: Tensor) -> None:
    slots = slot_mapping[: len(index_k)]
    require_values("slot_mapping", slots, None, len(index_cache) * BLOCK_TOKENS - 1)
    require_distinct("slot_mapping", slots, slots >= 0)


def _paging_values(index_cache: Tensor, block_table: Tensor, seq_lens: Tensor, max_seq_len: int) -> None:
    require_values("seq_lens", seq_lens, 0, max_seq_len)
    require_pages("block_table", block_table, block_count(seq_lens), len(index_cache))


def _decode_values(
    q_idx: Tensor,
    index_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_len: int,
    max_seq_len: int,
) -> None:
    _paging_values(index_cache, block_table, seq_lens[: len(q_idx) // query_len], max_seq_len)


def _prefill_values(
    q_idx: Tensor,
    index_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_query_len: int,
    max_seq_len: int,
) -> None:
    require_starts("cu_seqlens_q", cu_seqlens_q, len(q_idx))
    query_lens = cu_seqlens_q.diff()
    require_values("cu_seqlens_q.diff()", query_lens, 0, max_query_len)
    require_values("seq_lens", seq_lens[: len(query_lens)], query_lens, None)
    _paging_values(index_cache, block_table, seq_lens[: len(query_lens)], max_seq_len)


def _topk_length_values(score: Tensor, seq_lens: Tensor, query_len: int) -> None:
    """A length past `max_seq_len` has a meaning here: the candidates are clamped."""
    require_values("seq_lens", seq_lens[: score.shape[1] // query_len], 0, None)


@declare(_cache_format, values=_slot_values)
def index_cache_insert(
    index_k: Annotated[Tensor, reads("T, 128", BF16)],
    index_cache: Annotated[Tensor, writes("pages, 128, width", UINT8, FP8, BF16)],
    slot_mapping: Annotated[Tensor, indices(">= T")],
) -> None:
    """Store key i as token `slot % 128` of page `slot // 128`, in the cache's format.

    A bf16 cache `[pages, 128, 128]` stores the key, and an FP8 one rounds it, saturating at ±448.
    A uint8 cache `[pages, 128, 72]` is NVFP4. A row whose slot is negative or past the cache is skipped.
    Repeated slots and NaN keys give unspecified bytes.
    """


@declare(_whole_requests, _cache_format, _REQUEST_VECTORS, values=_decode_values)
def index_score_decode(
    q_idx: Queries,
    index_cache: Cache,
    score: ScoresOut,
    block_table: DecodeTable,
    seq_lens: DecodeLengths,
    init_blocks: Count,
    local_blocks: Count,
    query_len: QueryLen,
    max_seq_len: Count,
) -> None:
    """Score each block by the largest dot product of a query with the block's visible keys.

    Row `r * query_len + j` is token j of request r. `seq_lens` includes those tokens, which are cached
    already. The row sees `L = max(seq_lens[r] - query_len + j + 1, 0)` tokens, in n blocks. For block b,
    the first that applies: past the request's blocks, untouched; `b >= n`, -inf;
    `b >= n - local_blocks`, 1e29; `b < init_blocks`, 1e30; else the largest dot product, unscaled.
    A request of length 0 is padding and writes nothing.
    """


@declare(_prefill_batch, _cache_format, _VECTORS, values=_prefill_values)
def index_score_prefill(
    q_idx: Queries,
    index_cache: Cache,
    score: ScoresOut,
    block_table: PrefillTable,
    cu_seqlens_q: PrefillStarts,
    seq_lens: PrefillLengths,
    init_blocks: Count,
    local_blocks: Count,
    max_query_len: Count,
    max_seq_len: Count,
) -> None:
    """`index_score_decode` for ragged rows: request r owns those from `cu_seqlens_q[r]` to the next entry.

    They are the request's last tokens. A row at position p sees `p // 128 + 1` blocks. Its columns for the
    request's later blocks are either -inf or untouched.
    """


@declare(_whole_requests, _topk_width, _HEADS, values=_topk_length_values)
def index_topk_decode(
    score: Scores, topk_idx: BlocksOut, seq_lens: DecodeLengths, *, max_seq_len: Count, query_len: QueryLen
) -> None:
    """Write the ids of each row's k best blocks, best first, then -1 where it sees fewer than k.

    A row's candidates are the blocks that it sees in `index_score_decode`, at most M. The order is exact:
    equal scores put the larger id first, +0 beats -0, and NaN counts as -inf.
    """


@declare(_topk_width, _HEADS)
def index_topk_prefill(
    score: Scores,
    topk_idx: BlocksOut,
    *,
    max_seq_len: Count,
    num_valid_pages: Annotated[Tensor, indices(">= T")],
) -> None:
    """`index_topk_decode` with each row's number of candidates given. It is clamped to [0, M]."""


@declare(_whole_requests, _cache_format, _topk_width, _HEADS, _REQUEST_VECTORS, values=_decode_values)
def index_select_decode(
    q_idx: Queries,
    index_cache: Cache,
    topk_idx: BlocksOut,
    block_table: DecodeTable,
    seq_lens: DecodeLengths,
    init_blocks: Count,
    local_blocks: Count,
    query_len: QueryLen,
    max_seq_len: Count,
) -> None:
    """`index_score_decode`, then `index_topk_decode`, with no score tensor from the caller."""


@declare(_prefill_batch, _cache_format, _topk_width, _HEADS, _VECTORS, values=_prefill_values)
def index_select_prefill(
    q_idx: Queries,
    index_cache: Cache,
    topk_idx: BlocksOut,
    block_table: PrefillTable,
    cu_seqlens_q: PrefillStarts,
    seq_lens: PrefillLengths,
    init_blocks: Count,
    local_blocks: Count,
    max_query_len: Count,
    max_seq_len: Count,
) -> None:
    """`index_score_prefill`, then `index_topk_prefill`. A row that no request owns gets all -1."""
