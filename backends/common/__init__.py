"""Triton kernels and launch code that the vendors' backends share. It is not a plugin."""

from dispatch import Implementation

_MODULES = {
    "index_cache_insert": "minimax_m3.insert",
    "index_score_decode": "minimax_m3.score_decode",
    "index_score_prefill": "minimax_m3.score_prefill",
    "index_topk_decode": "minimax_m3.topk",
    "index_topk_prefill": "minimax_m3.topk",
    "index_select_decode": "minimax_m3.select",
    "index_select_prefill": "minimax_m3.select",
    "index_score_push_cp": "minimax_m3.score_decode",
    "indexer_norm_rope": "step5.norm_rope",
    "summary_update": "step5.summary_update",
    "summary_scores_decode": "step5.scores",
    "paged_mqa_logits": "step5.scores",
    "topk_regions": "step5.topk",
    "summary_select_prefill": "step5.select",
    "ple_ngram_ids": "ple.ngram_ids",
    "ple_gate": "ple.gate",
    "ple_conv": "ple.conv",
    "ple_gate_conv": "ple.gate_conv",
}
"""Where each op has a function of its own name."""


def triton_implementations() -> dict[str, Implementation]:
    """By op. They are given by name, so Triton is imported only on first use."""
    return {
        op: Implementation(f"{__name__}.{module}:{op}", warmup=f"{__name__}.launch:warm_up")
        for op, module in _MODULES.items()
    }
