"""The handle of `index_score_push_cp`: it moves queries and scores between ranks, and a backend scores."""

import socket
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._exchange import Collectives, Push, Shard
from .arguments import BF16, FP8, ArgumentError
from .ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH, block_count

__all__ = ["ContextParallel", "Shard", "ShardScorer", "with_scorer"]

ShardScorer = Callable[[Shard, Tensor, Tensor, Tensor, int, int, int, int], None]
"""Takes a shard, then `index_cache`, then `index_score_decode`'s arguments from `block_table` on."""


class _Terms(NamedTuple):
    """What all ranks must agree on."""

    heads: int
    max_tokens: int
    max_seq_len: int
    query_dtype: torch.dtype
    device_type: str
    push: bool | None


class ContextParallel:
    """Owns the buffers of `index_score_push_cp`. All ranks of the group make one together.

    One handle serves all layers, on one stream. A wait for another rank ends with the group's timeout.

    Args:
        group: A `torch.distributed` process group, or None for the default one.
        heads: The index heads of each rank.
        max_tokens: The most query rows of a call.
        max_seq_len: The largest `max_seq_len` of a call.
        device: This rank's device.
        query_dtype: `torch.float8_e4m3fn` or `torch.bfloat16`.
        push: Whether scores are stored straight into the peers' memory, or sent by collectives.
            By default they are pushed if the ranks are GPUs of one machine.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        heads: int,
        max_tokens: int,
        max_seq_len: int,
        device: torch.device | str,
        query_dtype: torch.dtype = FP8,
        push: bool | None = None,
    ) -> None:
        self.device = torch.empty(0, device=device).device
        self._terms = _Terms(heads, max_tokens, max_seq_len, query_dtype, self.device.type, push)
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            ranks = dist.get_world_size(group)
            if ranks < 1:
                raise ValueError("ContextParallel: this process is not a rank of the group")
            gathered: list = [None] * ranks
            dist.all_gather_object(gathered, (socket.gethostname(), self._terms), group)
            hosts, terms = zip(*gathered, strict=True)
            _require_agreement(terms)
            self.pushes = self.device.type == "cuda" and len(set(hosts)) == 1 if push is None else push
            self._exchange = (Push if self.pushes else Collectives)(
                dist.group.WORLD if group is None else group,
                (max_tokens, heads, KEY_WIDTH * query_dtype.itemsize),
                block_count(max_seq_len),
                self.device,
            )

    def require_fit(self, q_idx: Tensor, max_seq_len: int) -> None:
        terms, (tokens, heads, _) = self._terms, q_idx.shape
        if (heads, q_idx.dtype, q_idx.device) != (terms.heads, terms.query_dtype, self.device):
            raise ArgumentError(
                f"q_idx has {heads} heads of {q_idx.dtype} on {q_idx.device}, "
                f"but the handle was made for {terms.heads} of {terms.query_dtype} on {self.device}"
            )
        if tokens > terms.max_tokens:
            raise ArgumentError(f"q_idx has {tokens} rows, but the handle has room for {terms.max_tokens}")
        if max_seq_len > terms.max_seq_len:
            raise ArgumentError(
                f"max_seq_len is {max_seq_len}, but the handle has room for {terms.max_seq_len}"
            )

    def _shard(self, q_idx: Tensor, width: int) -> Shard:
        return self._exchange.shard(q_idx, width)

    def _score_and_exchange(self, score_shard: Callable[[Shard], None], q_idx: Tensor, width: int) -> Tensor:
        """Returns what each rank scored for this one: `[ranks, H, T, columns]`."""
        shard = self._shard(q_idx, width)
        self._exchange.gather_queries(q_idx)
        score_shard(shard)
        return self._exchange.deliver_scores(shard)


def with_scorer(scorer: ShardScorer, warming_up: Callable[[], bool] = lambda: False) -> Callable[..., None]:
    """A backend's `index_score_push_cp`. While `warming_up()`, it calls the scorer and does nothing else."""

    def index_score_push_cp(
        q_idx: Tensor,
        index_cache: Tensor,
        score: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        init_blocks: int,
        local_blocks: int,
        query_len: int,
        max_seq_len: int,
        handle: ContextParallel,
    ) -> None:
        def score_shard(shard: Shard) -> None:
            scorer(
                shard, index_cache, block_table, seq_lens, init_blocks, local_blocks, query_len, max_seq_len
            )

        width = block_count(max_seq_len)
        if warming_up():
            score_shard(handle._shard(q_idx, width))
        elif q_idx.numel() and width:
            received = handle._score_and_exchange(score_shard, q_idx, width)
            _interleave(received, score[..., :width], seq_lens, query_len)

    # Messages then name the backend's module.
    index_score_push_cp.__module__ = scorer.__module__
    index_score_push_cp.__qualname__ = index_score_push_cp.__name__
    return index_score_push_cp


def _require_agreement(terms: Sequence[_Terms]) -> None:
    """Every rank checks the terms of all, so that all raise, and none is left waiting."""
    for name, values in zip(_Terms._fields, zip(*terms, strict=True), strict=True):
        if any(value != values[0] for value in values):
            raise ValueError(f"ContextParallel: the ranks must agree on {name}, but gave {list(values)}")
    agreed = terms[0]
    for name in "heads", "max_tokens", "max_seq_len":
        if getattr(agreed, name) < 1:
            raise ValueError(f"ContextParallel: {name} is {getattr(agreed, name)}, but must be at least 1")
    if agreed.query_dtype not in (FP8, BF16):
        raise ValueError(f"ContextParallel: query_dtype is {agreed.query_dtype}, but must be {FP8} or {BF16}")
    if agreed.push and agreed.device_type != "cuda":
        raise ValueError(f"ContextParallel: push needs GPUs, but the device is {agreed.device_type}")


def _interleave(received: Tensor, score: Tensor, seq_lens: Tensor, query_len: int) -> None:
    """Put the ranks' columns in block order, and leave the blocks past each request's end untouched."""
    _, tokens, width = score.shape
    by_request = (tokens // query_len, query_len)
    scores = received.permute(1, 2, 3, 0).flatten(2)[..., :width].unflatten(1, by_request)
    first_tokens = torch.arange(0, width * BLOCK_TOKENS, BLOCK_TOKENS, device=score.device)
    cells = score.unflatten(1, by_request)
    torch.where(first_tokens < seq_lens[: by_request[0], None, None], scores, cells, out=cells)
