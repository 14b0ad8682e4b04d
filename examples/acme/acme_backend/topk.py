"""An op that writes in place."""

import numpy as np
from torch import Tensor


def topk(score: Tensor, topk_idx: Tensor, *, max_seq_len: int, num_valid_pages: Tensor) -> None:
    scores, blocks = score.numpy(), topk_idx.numpy()  # Views, which keep the caller's strides.
    heads, rows, k = blocks.shape
    counts = num_valid_pages[:rows].numpy().clip(0, -(-max_seq_len // 128))
    blocks[:] = -1
    for head, row in np.ndindex(heads, rows):
        values = scores[head, row, : counts[row]]
        values = np.where(np.isnan(values), -np.inf, values)
        # The last key counts first: the score, then +0 over -0, then the larger block id.
        best = np.lexsort((np.arange(len(values)), ~np.signbit(values), values))[::-1][:k]
        blocks[head, row, : len(best)] = best
