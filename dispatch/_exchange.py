"""The two ways in which context-parallel ranks trade queries and scores. Queries travel as bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Shard(NamedTuple):
    """One rank's share of a decode step: every block b with `b % ranks == rank`, for the heads of all."""

    queries: Tensor
    """`[T, ranks * H, 128]`, rank by rank."""
    rank: int
    ranks: int
    scores: Sequence[Tensor]
    """For each rank, where its H heads go: `[H, T, ceil(M / ranks)]`, with block b in column `b // ranks`."""
    offsets: Tensor
    """For a kernel: the elements from `scores[0]` to each of `scores`. They all have the same strides."""


class _Exchange:
    def __init__(
        self, group: Any, query_bytes: tuple[int, int, int], width: int, device: torch.device
    ) -> None:
        self._group, self._rank, self._ranks = group, group.rank(), group.size()
        tokens, self._heads, _ = query_bytes
        self._score_shape = self._ranks, self._heads, tokens, self._columns(width)
        self._queries = torch.empty((tokens, self._ranks, *query_bytes[1:]), dtype=torch.uint8, device=device)

    def shard(self, q_idx: Tensor, width: int) -> Shard:
        queries = self._queries[: len(q_idx)].flatten(1, 2).view(q_idx.dtype)
        return Shard(queries, self._rank, self._ranks, *self._destinations(len(q_idx), self._columns(width)))

    def _destinations(self, tokens: int, columns: int) -> tuple[Sequence[Tensor], Tensor]:
        raise NotImplementedError

    def _columns(self, width: int) -> int:
        return -(-width // self._ranks)


class Collectives(_Exchange):
    """An all-gather of the queries, and an all-to-all of the scores, each no larger than the call needs."""

    def __init__(
        self, group: Any, query_bytes: tuple[int, int, int], width: int, device: torch.device
    ) -> None:
        super().__init__(group, query_bytes, width, device)
        self._sent, self._received = torch.zeros((2, *self._score_shape), dtype=torch.float32, device=device)
        self._places = torch.arange(self._ranks, device=device)

    def _destinations(self, tokens: int, columns: int) -> tuple[Sequence[Tensor], Tensor]:
        sent = self._packed(self._sent, tokens, columns)
        return sent.unbind(), self._places * sent.stride(0)

    def gather_queries(self, q_idx: Tensor) -> None:
        own = q_idx.view(torch.uint8).contiguous()
        gathered = own.new_empty((self._ranks, *own.shape))
        dist.all_gather(list(gathered.unbind()), own, self._group)
        self._queries[: len(own)] = gathered.transpose(0, 1)

    def deliver_scores(self, shard: Shard) -> Tensor:
        _, tokens, columns = shard.scores[0].shape
        received = self._packed(self._received, tokens, columns)
        dist.all_to_all_single(received, self._packed(self._sent, tokens, columns), group=self._group)
        return received

    def _packed(self, buffer: Tensor, tokens: int, columns: int) -> Tensor:
        shape = torch.Size((self._ranks, self._heads, tokens, columns))
        return buffer.view(-1)[: shape.numel()].view(shape)


class Push(_Exchange):
    """Ranks read each other's queries, and write each other's scores, in torch's symmetric memory.

    One buffer of each kind is enough. A rank reaches a call's first barrier only after it has read the
    last call's scores, and its second barrier only after it has read this call's queries.
    """

    def __init__(
        self, group: Any, query_bytes: tuple[int, int, int], width: int, device: torch.device
    ) -> None:
        super().__init__(group, query_bytes, width, device)
        self._timeout_ms = int(group._get_backend(device).options._timeout.total_seconds() * 1000)
        self._kept: list[Tensor] = []
        self._offered = self._share(query_bytes, torch.uint8, device)
        self._received = self._share(self._score_shape, torch.float32, device)
        addresses = torch.tensor([buffer.data_ptr() for buffer in self._received], device=device)
        self._offsets = (addresses - addresses[0]) // torch.float32.itemsize

    def _share(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """A new buffer on each rank."""
        # Slow to import, and not in every build.
        from torch.distributed import _symmetric_memory as symmetric

        self._kept.append(symmetric.empty(shape, dtype=dtype, device=device))
        try:
            self._memory = symmetric.rendezvous(self._kept[-1], self._group)
        except RuntimeError as error:
            error.add_note("If these GPUs cannot reach each other's memory, give ContextParallel push=False.")
            raise
        return [self._memory.get_buffer(rank, tuple(shape), dtype) for rank in range(self._ranks)]

    def _destinations(self, tokens: int, columns: int) -> tuple[Sequence[Tensor], Tensor]:
        return [buffer[self._rank, :, :tokens, :columns] for buffer in self._received], self._offsets

    def gather_queries(self, q_idx: Tensor) -> None:
        tokens = len(q_idx)
        self._offered[self._rank][:tokens] = q_idx.view(torch.uint8)
        self._memory.barrier(0, self._timeout_ms)
        torch.stack([offered[:tokens] for offered in self._offered], 1, out=self._queries[:tokens])

    def deliver_scores(self, shard: Shard) -> Tensor:
        _, tokens, columns = shard.scores[0].shape
        self._memory.barrier(0, self._timeout_ms)
        return self._received[self._rank][:, :, :tokens, :columns]
