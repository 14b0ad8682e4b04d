"""A named call, and the table of all of them."""

import enum
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._registry import find_op
from ..arguments import FP32, INT32, INT64
from ..formats import bits
from ._draw import Draw, default_dtype
from .layouts import Guarded, Layout, allocate_guarded, packed

Arguments = dict[str, Any]


class Size(enum.IntEnum):
    SMALL = enum.auto()
    """Tens of pages or rows: quick even in an interpreter."""
    MEDIUM = enum.auto()
    """About a second for the reference on a CPU."""
    PRODUCTION = enum.auto()
    """What an engine runs. By default, only on accelerators."""


class Skip(Exception):
    """A case cannot run here. The message says why."""


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    build: Callable[[Draw], Arguments]
    """Returns the op's arguments by name, with tensors on the CPU. The kit lays them out on the device."""
    size: Size = Size.SMALL
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """By argument. Others are contiguous."""
    index_dtype: torch.dtype | None = None
    """Casts each argument that may be int32 or int64, if its values fit."""
    index_layout: Layout = packed
    """The layout of the metadata that `layouts` does not name."""
    exact: bool = False
    """No sum in this case rounds, so the tolerance does not apply."""
    in_range: bool = True
    """False if it holds values that `DISPATCH_DEBUG` refuses."""
    captured_with: Mapping[str, list[int]] = field(default_factory=dict)
    """What metadata holds while a CUDA graph is captured. Any other holds zeros."""

    def arguments(self, device: torch.device) -> tuple[Arguments, dict[str, Guarded]]:
        """The call, and the memory round each of its tensors. Every device gets the same values."""
        with default_dtype(FP32):  # An engine may have set another.
            arguments = self.build(Draw(zlib.crc32(self.name.encode())))
        placed = {}
        for parameter in find_op(self.op).parameters:
            name, values = parameter.name, arguments.get(parameter.name)
            if parameter.layout and values is not None:
                is_index = parameter.layout.dtypes == (INT32, INT64)
                if (
                    is_index
                    and self.index_dtype
                    and torch.equal(values.to(self.index_dtype).long(), values.long())
                ):
                    values = values.to(self.index_dtype)
                default = self.index_layout if is_index and not parameter.written else packed
                placed[name] = _place(values, self.layouts.get(name, default), device)
        return arguments | {name: guarded.tensor for name, guarded in placed.items()}, placed


def _place(values: Tensor, layout: Layout, device: torch.device) -> Guarded:
    try:
        guarded = allocate_guarded(values.shape, *layout(values.shape), values.dtype, device)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise Skip(f"too little memory on {device}") from None
        raise
    bits(guarded.tensor).copy_(bits(values).to(device))
    return guarded


_CASES: dict[str, dict[str, Case]] = {}
_OPTIONS = {option.name for option in fields(Case)}


def make_case(op: str, name: str, build: Callable[..., Arguments], /, **settings: Any) -> Case:
    """Settings that are fields of `Case` go to it, and the rest to `build`, after its `Draw`."""
    options = {key: settings.pop(key) for key in _OPTIONS & set(settings)}
    return Case(op, name, partial(build, **settings), **options)


def case_table(builders: Mapping[str, Callable[..., Arguments]]) -> Callable[..., None]:
    """Returns `add(name, **settings)`, which gives each of these ops a case. See `make_case`."""

    def add(name: str, /, **settings: Any) -> None:
        for op, build in builders.items():
            if name in _CASES.setdefault(op, {}):
                raise ValueError(f"{op} has a case named {name!r} already")
            _CASES[op][name] = make_case(op, name, build, **settings)

    return add


def cases_of(op: str) -> list[Case]:
    return list(_CASES.get(op, {}).values())
