"""Functions with vLLM 0.33's signatures and results. `DISPATCH_VLLM=1` puts them in place inside vLLM.

Called directly, an adapter raises `ValueError` for an option that the ops lack.
"""

from ...ops import ple_conv, ple_gate, ple_ngram_ids
from ._minimax_m3 import (
    minimax_m3_index_decode,
    minimax_m3_index_decode_score,
    minimax_m3_index_score,
    minimax_m3_index_topk,
)
from ._plugin import register
from ._step5 import (
    decode_summary_scores,
    indexer_norm_rope,
    paged_mqa_logits_sm90,
    select_regions,
    update_verify,
)

__all__ = [
    "decode_summary_scores",
    "indexer_norm_rope",
    "minimax_m3_index_decode",
    "minimax_m3_index_decode_score",
    "minimax_m3_index_score",
    "minimax_m3_index_topk",
    "paged_mqa_logits_sm90",
    "ple_conv",
    "ple_gate",
    "ple_ngram_ids",
    "register",
    "select_regions",
    "update_verify",
]
