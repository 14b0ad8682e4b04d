"""A workload is a named recipe for the arguments of one op."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

K, M = 2**10, 2**20


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    bytes: float = field(kw_only=True)
    """What any implementation must move to or from memory."""
    flops: float = field(default=0, kw_only=True)
    """What it must spend on matrix products."""


@dataclass(frozen=True)
class Workload:
    builder: Callable[..., Call]
    """Has the op's name, and makes random tensors on the default device."""
    shape: Mapping[str, Any]

    @property
    def op(self) -> str:
        return self.builder.__name__

    @property
    def name(self) -> str:
        return " ".join([self.op, *(_describe(name, value) for name, value in self.shape.items())])

    def build(self, device: torch.device) -> Call:
        with device:
            return self.builder(**self.shape)


def table(builder: Callable[..., Call], rows: Iterable[tuple[Any, ...]], **common: Any) -> list[Workload]:
    """One workload for each row of positional arguments."""
    return [Workload(builder, inspect.signature(builder).bind(*row, **common).arguments) for row in rows]


def _describe(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is True:
        return name
    for unit, suffix in (M, "M"), (K, "K"):
        if value and value % unit == 0:
            return f"{name}={value // unit}{suffix}"
    return f"{name}={value}"
