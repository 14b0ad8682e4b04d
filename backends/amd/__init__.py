"""For gfx942 and gfx950: FlyDSL kernels, then AITER where it serves, then the common Triton kernels."""

from functools import partial

import dispatch

from ..common import triton_implementations
from .installed import aiter_missing, flydsl_missing

ARCHITECTURES = "gfx942", "gfx950"


def _flydsl(op: str, module: str, declines: str | None = None) -> tuple[str, dispatch.Implementation]:
    fly = f"{__name__}.fly"
    return op, dispatch.Implementation(
        f"{fly}.{module}:{op}", declines and f"{fly}.{declines}", f"{fly}.launch:warm_up", flydsl_missing
    )


def _aiter(
    op: str, module: str, declines: str, needs: str = "ops/msa_attention.py", warmup: str | None = None
) -> tuple[str, dispatch.Implementation]:
    """AITER builds all its block kernels at once, when the self-check first calls one."""
    adapter = f"{__name__}.adapters.{module}"
    return op, dispatch.Implementation(
        f"{adapter}:{op}", f"{adapter}:{declines}", warmup, partial(aiter_missing, needs)
    )


_AHEAD_OF_TRITON = [
    _flydsl("index_score_decode", "score_decode", "score_decode:declines"),
    _flydsl("index_score_push_cp", "score_decode", "score_decode:declines"),
    _flydsl("index_select_decode", "select", "score_decode:declines"),
    _flydsl("index_topk_decode", "topk"),
    _flydsl("index_topk_prefill", "topk"),
    _aiter("index_score_decode", "block_scores", "declines_decode"),
    _aiter("index_score_prefill", "block_scores", "declines_prefill"),
    _aiter("index_topk_decode", "block_topk", "declines"),
    _aiter("index_topk_prefill", "block_topk", "declines"),
    _aiter(
        "paged_mqa_logits",
        "mqa_logits",
        "declines",
        needs="ops/flydsl/kernels/mqa_logits/fp8_paged_mqa_logits.py",
        warmup="operator:call",  # It compiles only by running, and then writes only a scratch result.
    ),
]


def unsupported(device: dispatch.Device) -> str | None:
    return None if device.arch in ARCHITECTURES else "needs an AMD GPU of architecture gfx942 or gfx950"


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    ops = {
        op: [*(each for name, each in _AHEAD_OF_TRITON if name == op), triton]
        for op, triton in triton_implementations().items()
    }
    return dispatch.Backend(name="amd", priority=100, ops=ops, unsupported=unsupported, tested_on=())
