"""AITER's FlyDSL kernel for paged MQA logits, in the builds in which it reads an unshuffled cache.

AITER's Triton kernel for the same op scales a key before the ReLU. It differs from ours wherever a scale is
negative, which the host cannot rule out, so it is not used.
"""

import math

from aiter.ops.flydsl.kernels.mqa_logits import fp8_paged_mqa_logits
from torch import Tensor

from dispatch.arguments import INT32_MAX

from .calling import AiterFunction, bounded, is_packed

_logits = AiterFunction(
    fp8_paged_mqa_logits,
    "flydsl_fp8_paged_mqa_logits",
    "q_fp8 kv_cache weights out_logits context_lens kv_indices max_model_len Preshuffle KVBlockSize",
)


def declines(
    q: Tensor, kv_fused: Tensor, weights: Tensor, table: Tensor, _: Tensor, max_seq_len: int, **__: object
) -> str | None:
    if _logits.misfit:
        return _logits.misfit
    if _logits.parameters["Preshuffle"].default is not False:
        return "the installed AITER's logits kernel reads only a preshuffled cache"
    if q.shape[2:] not in ((32, 128), (64, 128)):
        return "AITER's logits kernel takes 32 or 64 heads of width 128"
    if not (is_packed(q) and is_packed(kv_fused)):
        return "AITER's logits kernel needs contiguous, aligned inputs"
    sizes = q.numel(), kv_fused.numel(), len(weights) * table.shape[1] * 4, max_seq_len * 4
    if not all(0 < size <= INT32_MAX for size in sizes):
        return "the batch is empty, or too large for AITER's 32-bit offsets"
    return None


def paged_mqa_logits(
    q: Tensor,
    kv_fused: Tensor,
    weights: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    *,
    schedule_meta: object,
    out: Tensor,
) -> None:
    """AITER hides a request's last keys from its earlier rows, so each row goes as a request of its own."""
    (requests, rows, *_), page_keys = q.shape, kv_fused.shape[1]
    lengths = seq_lens[:requests].reshape(requests, -1).expand(-1, rows)
    table = block_tables[:requests, None].expand(-1, rows, -1)
    _logits(
        out,
        q_fp8=q.flatten(0, 1)[:, None],
        kv_cache=kv_fused,
        weights=weights.contiguous(),
        out_logits=out.fill_(-math.inf),
        context_lens=bounded(lengths, min(max_seq_len, table.shape[2] * page_keys)).flatten(),
        kv_indices=bounded(table, len(kv_fused) - 1).flatten(0, 1),
        max_model_len=max_seq_len,
        Preshuffle=False,
        KVBlockSize=page_keys,
    )
