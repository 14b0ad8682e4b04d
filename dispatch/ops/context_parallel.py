"""MiniMax-M3 decode scores, with the reading of the cache divided among ranks."""

from torch import Tensor

from .._declaration import declare
from ..distributed import ContextParallel
from .minimax_m3 import (
    _REQUEST_VECTORS,
    Cache,
    Count,
    DecodeLengths,
    DecodeTable,
    Queries,
    QueryLen,
    ScoresOut,
    _cache_format,
    _decode_values,
    _whole_requests,
)


def _fits_handle(handle: ContextParallel, q_idx: Tensor, max_seq_len: int) -> None:
    handle.require_fit(q_idx, max_seq_len)


@declare(_whole_requests, _cache_format, _REQUEST_VECTORS, _fits_handle, values=_decode_values)
def index_score_push_cp(
    q_idx: Queries,
    index_cache: Cache,
    score: ScoresOut,
    block_table: DecodeTable,
    seq_lens: DecodeLengths,
    init_blocks: Count,
    local_blocks: Count,
    query_len: QueryLen,
    max_seq_len: Count,
    handle: ContextParallel,
) -> None:
    """`index_score_decode` for this rank's heads, while reading only this rank's share of the pages.

    It is a collective. Each rank of the handle's group holds the whole cache, and makes the same calls,
    with the same table, lengths and integers. A rank scores every N-th block for the heads of all N.
    """
