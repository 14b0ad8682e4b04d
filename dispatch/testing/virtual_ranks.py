"""A context-parallel handle that needs no process group, so that parity cases reach a shard scorer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ArgumentError
from ..distributed import ContextParallel, Shard


class VirtualRanks(ContextParallel):
    """Plays every rank in turn, each with a buffer of its own. A call holds the heads of all of them."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def __repr__(self) -> str:
        return f"VirtualRanks({self.ranks})"

    def require_fit(self, q_idx: Tensor, max_seq_len: int) -> None:
        if q_idx.shape[1] % self.ranks:
            raise ArgumentError(f"q_idx has {q_idx.shape[1]} heads, but must have a multiple of {self.ranks}")

    def _shard(self, q_idx: Tensor, width: int) -> Shard:
        return self._shards(q_idx, width)[1][0]

    def _score_and_exchange(self, score_shard: Callable[[Shard], None], q_idx: Tensor, width: int) -> Tensor:
        buffers, shards = self._shards(q_idx, width)
        for shard in shards:
            score_shard(shard)
        return buffers.flip(0).transpose(0, 1).flatten(1, 2)

    def _shards(self, q_idx: Tensor, width: int) -> tuple[Tensor, list[Shard]]:
        """The buffers are `[owner, sender, H, T, columns]`, with owners in reverse, as addresses may be."""
        (tokens, heads, _), ranks = q_idx.shape, self.ranks
        shape = ranks, ranks, heads // ranks, tokens, -(-width // ranks)
        buffers = q_idx.new_full(shape, torch.nan, dtype=torch.float32)
        offsets = torch.arange(ranks, device=q_idx.device) * -buffers.stride(0)
        return buffers, [
            Shard(q_idx, rank, ranks, buffers[:, rank].unbind()[::-1], offsets) for rank in range(ranks)
        ]
