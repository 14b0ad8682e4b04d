"""Every op from one token to ten times the production size, with odd shapes between.

An op's first workload is its smallest. The large ones grow each size in turn, to show any cliff.
"""

from .._workload import K, M, table
from . import minimax_m3, ple, step5

_DECODES = [(1, 1, 1, 1), (7, 5001, 3, 5), (33, 100_003, 1, 4), (2560, 8 * K, 1, 1), (320, 128 * K, 1, 4)]
_DECODES += [(2560, 8 * K, 4, 4), (1, 10 * M, 1, 4)]
_PREFILLS = [(1, 1, 1), (1, 128 * K, 1), (1001, 50_001, 3), (8 * K, 1280 * K, 1), (80 * K, 128 * K, 1)]
_SHORT_PREFILLS = [(3, 8 * K, 1, 256), (3, 8 * K, 1, 2560)]
_STEPS = [("decode", 1, 1), ("decode", 37, 1), ("decode", 2560, 1), ("spec", 37, 3), ("spec", 640, 4)]
_STEPS += [("prefill", 1, 1), ("prefill", 7, 1001), ("prefill", 2560, 3), ("prefill", 1, 80 * K)]

BREADTH = [
    *table(minimax_m3.index_cache_insert, [("nvfp4", tokens) for tokens in (1, 1001, 80 * K)]),
    *table(minimax_m3.index_score_decode, [("nvfp4", *shape) for shape in _DECODES]),
    *table(minimax_m3.index_score_prefill, [("fp8", *shape) for shape in (*_PREFILLS, *_SHORT_PREFILLS)]),
    *table(minimax_m3.index_topk_decode, _DECODES),
    *table(minimax_m3.index_topk_prefill, _PREFILLS),
    *table(minimax_m3.index_select_decode, [("nvfp4", *shape) for shape in _DECODES]),
    *table(minimax_m3.index_select_prefill, [("fp8", *shape) for shape in (*_PREFILLS, *_SHORT_PREFILLS)]),
    *table(step5.indexer_norm_rope, [(1, 1), (1001, 3), (80 * K, 4)]),
    *table(step5.indexer_norm_rope, [(37, 3), (2560, 4)], fused=True),
    *table(step5.summary_update, [(1, 1), (37, 5), (7, 1001), (2560, 4), (1, 80 * K)]),
    *table(step5.summary_scores_decode, [(1, 8, 1, 1), (7, 5001, 3, 5), (33, 100_003, 1, 1)]),
    *table(step5.summary_scores_decode, [(2560, 8 * K, 1, 1), (1, 10 * M, 1, 1), (320, 128 * K, 1, 4)]),
    *table(step5.paged_mqa_logits, [(1, 1, 8, 1, 256), (7, 5001, 4, 3, 256), (320, 16 * K, 8, 1, 256)]),
    *table(step5.paged_mqa_logits, [(1, 1280 * K, 64, 1), (1280, 8 * K, 64, 1)], width=128),
    *table(step5.topk_regions, [(1, 1), (37, 5001), (133, 100_003), (4, 1280 * K), (20 * K, 16 * K)]),
    *table(step5.summary_select_prefill, [(1, 8, 1), *_PREFILLS[1:], *_SHORT_PREFILLS]),
    *table(ple.ple_ngram_ids, [(1, 1), (37, 5), (2560, 1), (4, 20 * K)]),
    *table(ple.ple_gate, [(1,), (1001,), (80 * K,)]),
    *table(ple.ple_conv, _STEPS),
    *table(ple.ple_gate_conv, _STEPS),
]
