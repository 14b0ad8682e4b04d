"""Every op as a typed function: `dispatch.ops.ple_gate(...)` is `dispatch.op("ple_gate", ...)`."""

from .context_parallel import index_score_push_cp
from .minimax_m3 import (
    index_cache_insert,
    index_score_decode,
    index_score_prefill,
    index_select_decode,
    index_select_prefill,
    index_topk_decode,
    index_topk_prefill,
)
from .ple import ple_conv, ple_gate, ple_gate_conv, ple_ngram_ids
from .step5 import (
    DecodeMetadata,
    indexer_norm_rope,
    paged_mqa_logits,
    summary_scores_decode,
    summary_select_prefill,
    summary_update,
    topk_regions,
)

__all__ = [
    "DecodeMetadata",
    "index_cache_insert",
    "index_score_decode",
    "index_score_prefill",
    "index_score_push_cp",
    "index_select_decode",
    "index_select_prefill",
    "index_topk_decode",
    "index_topk_prefill",
    "indexer_norm_rope",
    "paged_mqa_logits",
    "ple_conv",
    "ple_gate",
    "ple_gate_conv",
    "ple_ngram_ids",
    "summary_scores_decode",
    "summary_select_prefill",
    "summary_update",
    "topk_regions",
]
