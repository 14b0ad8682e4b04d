"""What the three families share: the requests, their schedule and pages, and a checked, timed call."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calls import op
from ..arguments import BF16
from ..testing import Agreement, Draw, compare_call

PROMPT_TOKENS = 8342, 4669, 1025, 129, 37
CACHED_TOKENS = 8192, 4608, 1024, 0, 0
"""The part of each prompt that a prefix cache holds already."""
CHUNK_TOKENS = 96
DECODE_STEPS = 8
MAX_SEQ_LEN = max(PROMPT_TOKENS) + DECODE_STEPS


class Record(NamedTuple):
    seconds: float
    agreement: Agreement


@dataclass(frozen=True)
class Step:
    """The metadata of one batch."""

    phase: str
    tokens: int
    starts: Tensor
    seq_lens: Tensor
    requests: Tensor
    """For each token, as is `positions`."""
    positions: Tensor

    @staticmethod
    def between(phase: str, before: Tensor, after: Tensor) -> "Step":
        counts = after - before
        starts, requests = torch.nn.functional.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
        positions = torch.arange(len(requests), device=counts.device) + (before - starts[:-1])[requests]
        return Step(phase, len(requests), starts.int(), after.int(), requests, positions)


@dataclass(frozen=True)
class Pages:
    table: Tensor
    page_tokens: int

    def slots(self, step: Step) -> Tensor:
        page = self.table[step.requests, step.positions // self.page_tokens].long()
        return page * self.page_tokens + step.positions % self.page_tokens


class Engine:
    def __init__(self, device: torch.device) -> None:
        self.device, self.draw = device, Draw(0)
        self.records: dict[tuple[str, str], list[Record]] = defaultdict(list)
        """By phase and op."""
        self.cached = torch.tensor(CACHED_TOKENS, device=device)
        self.prefix = Step.between("prefix", torch.zeros_like(self.cached), self.cached)
        self._phase = self.prefix.phase

    def steps(self) -> Iterator[Step]:
        """Prefill in chunks, in which a request that has finished has no rows. Then decode."""
        done, prompts = self.cached, torch.tensor(PROMPT_TOKENS, device=self.device)
        while (done < prompts + DECODE_STEPS).any():
            self._phase = "prefill" if (done < prompts).any() else "decode"
            after = (done + CHUNK_TOKENS).minimum(prompts) if self._phase == "prefill" else done + 1
            yield Step.between(self._phase, done, after)
            done = after

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """`dispatch.op`, timed. The comparison before it leaves the state alone, and compiles the kernels."""
        agreement = compare_call(name, args, kwargs)
        started = self._now()
        result = op(name, *args, **kwargs)
        self.records[self._phase, name].append(Record(self._now() - started, agreement))
        return result

    def shuffled_pages(self, page_tokens: int) -> Pages:
        columns = -(-MAX_SEQ_LEN // page_tokens)
        table = self.draw.permutation(len(PROMPT_TOKENS) * columns).view(-1, columns)
        return Pages(table.to(self.device, torch.int32), page_tokens)

    def normal(self, *shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> Tensor:
        return self.draw.normal(*shape, dtype=dtype, scale=scale).to(self.device)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
