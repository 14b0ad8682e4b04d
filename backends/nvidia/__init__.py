"""Triton kernels, tuned for Hopper."""

from importlib.util import resolve_name

import dispatch

_MODULES = {
    "index_cache_insert": "..common.minimax_m3.insert",
    "index_score_decode": "..common.minimax_m3.score_decode",
    "index_score_prefill": "..common.minimax_m3.score_prefill",
    "index_topk_decode": "..common.minimax_m3.topk",
    "index_topk_prefill": "..common.minimax_m3.topk",
    "index_select_decode": "..common.minimax_m3.select",
    "index_select_prefill": "..common.minimax_m3.select",
    "indexer_norm_rope": "..common.step5.norm_rope",
    "summary_update": "..common.step5.summary_update",
    "summary_scores_decode": "..common.step5.scores",
    "paged_mqa_logits": "..common.step5.scores",
    "topk_regions": "..common.step5.topk",
    "summary_select_prefill": "..common.step5.select",
    "ple_ngram_ids": "..common.ple.ngram_ids",
    "ple_gate": "..common.ple.gate",
    "ple_conv": "..common.ple.conv",
    "ple_gate_conv": "..common.ple.gate_conv",
}
"""Where each op has a function of its own name. They import Triton, so they are loaded on first use."""


def unsupported(device: dispatch.Device) -> str | None:
    return None if device.arch == "sm_90" else "needs an NVIDIA Hopper GPU (sm_90)"


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    warm_up = f"{resolve_name('..common.launch', __name__)}:warm_up"
    ops = {
        op: dispatch.Implementation(f"{resolve_name(module, __name__)}:{op}", warmup=warm_up)
        for op, module in _MODULES.items()
    }
    return dispatch.Backend(name="nvidia", priority=100, ops=ops, unsupported=unsupported)
