"""Reads an op's annotated signature."""

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

from .arguments import Bounds, Layout


@dataclass(frozen=True)
class Parameter:
    name: str
    type: type
    """Tensor, int, float, bool, str or a handle's class; `object` for an argument that the op ignores."""
    optional: bool
    keyword_only: bool
    default: Any
    layout: Layout | None = None
    bounds: Bounds | None = None
    choices: tuple[Any, ...] = ()

    @property
    def written(self) -> bool:
        return self.layout is not None and self.layout.written

    @property
    def is_handle(self) -> bool:
        return self.type not in (torch.Tensor, int, float, bool, str, object)


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    signature = inspect.signature(function, eval_str=True)
    return [_parameter(function.__name__, given) for given in signature.parameters.values()]


def result_tensor_count(annotation: Any) -> int:
    """How many tensors a result holds, through tuples and named tuples."""
    if annotation is torch.Tensor:
        return 1
    named = hasattr(annotation, "_fields")
    parts = typing.get_type_hints(annotation).values() if named else typing.get_args(annotation)
    return sum(map(result_tensor_count, parts))


def _parameter(op: str, given: inspect.Parameter) -> Parameter:
    kind, notes, choices = given.annotation, [], tuple[Any, ...]()
    optional = typing.get_origin(kind) in (typing.Union, types.UnionType)
    if optional:
        (kind,) = set(typing.get_args(kind)) - {type(None)}
    if typing.get_origin(kind) is Annotated:
        kind, *notes = typing.get_args(kind)
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        kind = type(choices[0])
    if kind is given.empty or not isinstance(kind, type):
        raise TypeError(f"{op}: {given.name} must be annotated with a class, such as Tensor or int")
    layout = next((note for note in notes if isinstance(note, Layout)), None)
    if kind is torch.Tensor and layout is None:
        layout = Layout("...", (), written=False, any_strides=True)
    bounds = next((note for note in notes if isinstance(note, Bounds)), None)
    keyword_only = given.kind is given.KEYWORD_ONLY
    return Parameter(given.name, kind, optional, keyword_only, given.default, layout, bounds, choices)
