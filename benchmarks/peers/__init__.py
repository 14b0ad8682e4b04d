"""vLLM 0.33's kernels, and the DeepGEMM inside its wheel, as one more backend. It runs only by name.

Each is timed on the call that vLLM makes in every layer. What vLLM prepares once for a step, or would store
in another format, is prepared before the clock starts.
"""

import importlib.util

import dispatch

NAME = "peer"
_OPS = {
    "minimax_m3": (
        "index_score_decode",
        "index_score_prefill",
        "index_topk_decode",
        "index_topk_prefill",
        "index_select_decode",
        "index_select_prefill",
    ),
    "step5": (
        "indexer_norm_rope",
        "summary_update",
        "summary_scores_decode",
        "topk_regions",
        "summary_select_prefill",
    ),
    "ple": ("ple_ngram_ids", "ple_gate", "ple_conv", "ple_gate_conv"),
}


def unsupported(device: dispatch.Device) -> str | None:
    if device.arch != "sm_90":
        return "is set up for an NVIDIA Hopper GPU (sm_90)"
    return None if importlib.util.find_spec("vllm") else "needs vLLM"


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    ops = {
        op: [dispatch.Implementation(f"{__name__}.{family}:{op}")] for family in _OPS for op in _OPS[family]
    }
    ops["paged_mqa_logits"] = [
        dispatch.Implementation(
            f"{__name__}.{module}:paged_mqa_logits",
            declines=lambda q, *_, width=width, **__: None if q.shape[3] == width else f"needs width {width}",
        )
        for module, width in (("step5", 256), ("deep_gemm", 128))
    ]
    return dispatch.Backend(NAME, -1, ops, unsupported)
