"""Plain PyTorch on any device: the meaning of every op."""

import dispatch

_OPS = {
    "minimax_m3": (
        "index_cache_insert",
        "index_score_decode",
        "index_score_prefill",
        "index_topk_decode",
        "index_topk_prefill",
        "index_select_decode",
        "index_select_prefill",
        "index_score_push_cp",
    ),
    "step5": (
        "indexer_norm_rope",
        "summary_update",
        "summary_scores_decode",
        "paged_mqa_logits",
        "topk_regions",
        "summary_select_prefill",
    ),
    "ple": ("ple_ngram_ids", "ple_gate", "ple_conv", "ple_gate_conv"),
}


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    ops = {op: f"{__name__}.{family}:{op}" for family, names in _OPS.items() for op in names}
    return dispatch.Backend(name="reference", priority=0, ops=ops)
