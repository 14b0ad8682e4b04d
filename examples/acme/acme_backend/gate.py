"""An op that has results, and takes only some arguments."""

import numpy as np
import torch
from torch import Tensor


def declines(key: Tensor, *others: object) -> str | None:
    return None if key.dtype == torch.bfloat16 else f"needs bf16 activations, not {key.dtype}"


def gate(
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    norm_key_w: Tensor,
    norm_query_w: Tensor,
    norm_conv_w: Tensor,
    eps: float,
    *,
    out: tuple[Tensor, Tensor],
) -> None:
    width = value.shape[1]

    def load(tensor: Tensor) -> np.ndarray:
        return tensor.detach().float().unflatten(-1, (-1, width)).numpy()

    def normalise(streams: np.ndarray, weight: Tensor) -> np.ndarray:
        inverse_rms = 1 / np.sqrt(np.square(streams).mean(-1, keepdims=True) + eps)
        return to_bf16(streams * inverse_rms * (1 + load(weight)))

    with np.errstate(all="ignore"):
        terms = to_bf16(normalise(load(key), norm_key_w) * normalise(load(hidden), norm_query_w))
        match = to_bf16(to_bf16(terms.sum(-1, keepdims=True)) / width**0.5)
        logit = np.sign(match) * to_bf16(np.sqrt(np.maximum(np.abs(match), 1e-6)))
        gated = to_bf16(to_bf16(1 / (1 + np.exp(-logit))) * load(value))
        for result, streams in zip(out, (gated, normalise(gated, norm_conv_w)), strict=True):
            result.copy_(torch.from_numpy(streams).flatten(1))


def to_bf16(values: np.ndarray) -> np.ndarray:
    """The roundings are part of the op's result: they are where the model stores a tensor."""
    return torch.from_numpy(values).bfloat16().float().numpy()
