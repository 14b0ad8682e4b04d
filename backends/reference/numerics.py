"""The roundings, products and orders that the ops share."""

import torch
from torch import Tensor


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x as `dtype` would store it, in fp32."""
    return x.to(dtype).float()


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Each row of `a` with each row of `b`, in float64, which neither autocast nor TF32 touches."""
    return a.double() @ b.double().mT


def unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def best_columns(scores: Tensor, candidates: Tensor, k: int, *, larger_first: bool) -> Tensor:
    """The k best of each row's first `candidates` columns, best first, then -1.

    The order is that of the fp32 bits, so +0 beats -0. `larger_first` says which of two equal scores wins.
    """
    bits = scores.view(torch.int32).long()
    columns = torch.arange(scores.shape[-1], device=scores.device)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 + (columns if larger_first else ~columns)
    keys.masked_fill_(columns >= candidates[..., None], torch.iinfo(torch.int64).min)
    best = keys.topk(min(k, len(columns))).indices
    best.masked_fill_(best >= candidates[..., None], -1)
    return torch.nn.functional.pad(best, (0, k - best.shape[-1]), value=-1)
