"""For gfx942 and gfx950: FlyDSL kernels, then AITER where it serves, then the common Triton kernels."""

import dispatch

from ..common import triton_implementations
from .installed import flydsl_missing

ARCHITECTURES = "gfx942", "gfx950"

_FLYDSL = {
    "index_score_decode": ("score_decode", "score_decode:declines"),
    "index_score_push_cp": ("score_decode", "score_decode:declines"),
    "index_select_decode": ("select", "score_decode:declines"),
    "index_topk_decode": ("topk", None),
    "index_topk_prefill": ("topk", None),
}
"""Where each op has a function of its own name, and what turns calls down for it."""


def unsupported(device: dispatch.Device) -> str | None:
    return None if device.arch in ARCHITECTURES else "needs an AMD GPU of architecture gfx942 or gfx950"


def _flydsl_implementations() -> dict[str, dispatch.Implementation]:
    fly = f"{__name__}.fly"
    return {
        op: dispatch.Implementation(
            f"{fly}.{module}:{op}", declines and f"{fly}.{declines}", f"{fly}.launch:warm_up", flydsl_missing
        )
        for op, (module, declines) in _FLYDSL.items()
    }


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    sources = _flydsl_implementations(), triton_implementations()
    ops = {op: [source[op] for source in sources if op in source] for op in sources[-1]}
    return dispatch.Backend(name="amd", priority=100, ops=ops, unsupported=unsupported, tested_on=())
