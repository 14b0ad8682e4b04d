"""Triton kernels, tuned for Hopper."""

from importlib.util import resolve_name

import dispatch

_MODULES = {
    "index_cache_insert": "..common.index_insert",
    "index_score_decode": ".minimax_m3.score_decode",
    "index_score_prefill": ".minimax_m3.score_prefill",
    "index_topk_decode": ".minimax_m3.topk",
    "index_topk_prefill": ".minimax_m3.topk",
    "index_select_decode": ".minimax_m3.select",
    "index_select_prefill": ".minimax_m3.select",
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
