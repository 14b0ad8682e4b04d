"""The indexer and PLE calls that one layer of vLLM makes in a serving step, on random data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatch.arguments import INT32

Layer = Callable[[Any], dict[str, Tensor]]
"""Gets vLLM's functions, or ours, as attributes. Returns the outputs and the state, by name."""


class Step(NamedTuple):
    """Decoding requests come first, then one request's prefill chunk."""

    decodes: int
    query_len: int
    chunk: int
    context: int
    """The length of the chunk's request, and of the first decoding one. The others are shorter."""

    @property
    def decode_tokens(self) -> int:
        return self.decodes * self.query_len

    @property
    def tokens(self) -> int:
        return self.decode_tokens + self.chunk

    def starts(self) -> Tensor:
        """It ends with the chunk's request, even if that has no rows."""
        return torch.tensor([*range(0, self.decode_tokens + 1, self.query_len), self.tokens], dtype=INT32)

    def lengths(self) -> Tensor:
        shortfall = torch.arange(self.decodes + 1) % max(self.decodes, 1) * (self.context // 40 + 1)
        return (self.context - shortfall).to(INT32)


STEPS = {
    "prefill": Step(decodes=0, query_len=1, chunk=8192, context=32_768),
    "decode": Step(decodes=32, query_len=1, chunk=0, context=131_072),
    "mixed speculative": Step(decodes=32, query_len=4, chunk=512, context=32_768),
}
