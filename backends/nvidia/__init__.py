"""The common Triton kernels. They are tuned for Hopper, and serve its neighbours wherever they fit."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dispatch

from ..common import triton_implementations

ARCHITECTURES = "sm_89", "sm_90", "sm_100", "sm_120"


def _needs(architectures: tuple[str, ...], device: dispatch.Device) -> str | None:
    return None if device.arch in architectures else f"needs an NVIDIA GPU: {' or '.join(architectures)}"


def _on(implementation: dispatch.Implementation, *architectures: str) -> dispatch.Implementation:
    return replace(implementation, unsupported=partial(_needs, architectures))


def _declines_bf16(q_idx: Tensor, index_cache: Tensor, *_: Any) -> str | None:
    wide = torch.bfloat16 in (q_idx.dtype, index_cache.dtype)
    return "four pages of bf16 keys do not fit on this card's multiprocessors" if wide else None


@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    ops = {op: [implementation] for op, implementation in triton_implementations().items()}
    # The prefill kernels keep a large operand on the chip, which not every card has room for.
    for op in "index_score_prefill", "index_select_prefill":
        (kernel,) = ops[op]
        ops[op] = [_on(kernel, "sm_90"), _on(replace(kernel, declines=_declines_bf16), "sm_100", "sm_120")]
    ops["summary_select_prefill"] = [_on(ops["summary_select_prefill"][0], "sm_90", "sm_100")]
    return dispatch.Backend("nvidia", 100, ops, partial(_needs, ARCHITECTURES), tested_on=["sm_90"])
