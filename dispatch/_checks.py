"""Turns an op's annotations into straight-line Python that checks a call.

Every call is checked, and a loop over the annotations would cost several times the launch that follows.
So the checks are written out as source, once, the way `dataclasses` writes `__init__`.
"""

import ast
import inspect
import numbers
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ._parameters import Parameter
from .arguments import ArgumentError, Layout, Limit

Rule = Callable[..., None]
"""A further check. Its parameters name its inputs: arguments, sizes, `<tensor>_dtype`, `<tensor>_strides`."""

NO_BACKWARD = "requires grad, but the op has no backward pass; call it under torch.no_grad()"

_SCALAR_KINDS: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: (numbers.Integral, np.bool_),
    str: str,
}


class Checks:
    """`lines` check the arguments, normalise the scalars and leave the tensors' device in `_device`."""

    def __init__(self, parameters: Sequence[Parameter], rules: Sequence[Rule | Limit]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {
            "_Tensor": torch.Tensor,
            "_ArgumentError": ArgumentError,
            "_grad_enabled": torch.is_grad_enabled,
            "_plain_scalar": _plain_scalar,
            "_check_strides": _check_strides,
            "_wrong_dtype": _wrong_dtype,
            "_refuse_gradients": _refuse_gradients,
        }
        self._known: set[str] = set()
        self._waiting = list(rules)
        tensors = [p for p in parameters if p.layout]
        self._anchor = next(p.name for p in tensors if not p.optional)
        for parameter in parameters:
            if not parameter.layout:
                self._add(parameter, self._scalar(parameter))
        for parameter in sorted(tensors, key=lambda p: p.name != self._anchor):
            self._add(parameter, self._tensor(parameter))
        if self._waiting:
            rule = self._waiting[0]
            raise TypeError(f"{getattr(rule, '__name__', rule)} asks for a name that is no argument or size")
        self._gradients([p for p in tensors if _may_be_floating(p)])

    def _add(self, parameter: Parameter, source: Iterator[str]) -> None:
        """Add one argument's lines, then each rule that has all its inputs now."""
        known_before, lines = set(self._known), list(source)
        if parameter.optional and lines:
            lines = [f"if {parameter.name} is not None:", *(f"    {line}" for line in lines)]
            self._known = known_before
        self.lines += lines
        self._known.add(parameter.name)
        for rule in list(self._waiting):
            inputs = _inputs(rule)
            if self._known.issuperset(inputs):
                self._waiting.remove(rule)
                if isinstance(rule, Limit):
                    self.lines.append(_enforce(rule, rule.expression))
                else:
                    self.lines.append(f"{self._constant(rule)}({', '.join(inputs)})")

    def _constant(self, value: object) -> str:
        name = f"_constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def _scalar(self, parameter: Parameter) -> Iterator[str]:
        name, kind, bounds = parameter.name, parameter.type.__name__, parameter.bounds
        if parameter.is_handle:
            wrong = f"not isinstance({name}, {self._constant(parameter.type)})"
            yield _fail(wrong, f"{name} has type {{type({name}).__name__}}, but must be a {kind}")
        elif parameter.type is not object:
            yield f"if type({name}) is not {kind}: {name} = _plain_scalar({name!r}, {name}, {kind})"
        if bounds:
            wrong = f"not {self._number(bounds.low)} <= {name} <= {self._number(bounds.high)}"
            yield _fail(wrong, f"{name} is {{{name}}}, but must be {bounds}")
        if choices := parameter.choices:
            message = f"{name} is {{{name}!r}}, but must be one of {', '.join(map(repr, choices))}"
            yield _fail(f"{name} not in {choices!r}", message)

    def _number(self, value: float) -> str:
        return repr(value) if isinstance(value, int) else self._constant(value)

    def _tensor(self, parameter: Parameter) -> Iterator[str]:
        name, layout = parameter.name, parameter.layout
        assert layout is not None
        yield _fail(
            f"not isinstance({name}, _Tensor)",
            f"{name} has type {{type({name}).__name__}}, but must be a tensor",
        )
        if name == self._anchor:
            yield f"_device = {name}.device"
        else:
            message = f"{name} is on {{{name}.device}}, but must be on {{_device}} with {self._anchor}"
            yield _fail(f"{name}.device != _device", message)
        if layout.dtypes:
            allowed = self._allowed_dtypes(layout)
            self._known.add(f"{name}_dtype")
            yield f"{name}_dtype = {name}.dtype"
            yield f"if {name}_dtype not in {allowed}: raise _wrong_dtype({name!r}, {name}, {allowed})"
        sizes = [] if layout.shape == "..." else [size.strip() for size in layout.shape.split(",")]
        targets = (yield from self._shape(name, sizes)) if sizes else []
        yield from self._strides(name, layout, targets)

    def _strides(self, name: str, layout: Layout, sizes: list[str]) -> Iterator[str]:
        """Contiguous tensors and their plain slices pass inline, and so do their `.mT` where that is allowed.

        Anything else gets the full check.
        """
        strides = f"{name}_strides"
        lines = [f"{strides} = {name}.stride()"]
        if layout.written or not layout.any_strides:
            axes = list(enumerate(sizes))
            doubt = _not_nested(strides, axes if layout.written else axes[-1:])
            if layout.any_strides and len(axes) > 1:
                doubt = f"({doubt}) and ({_not_nested(strides, [*axes[:-2], axes[-1], axes[-2]])})"
            check = f"_check_strides({name!r}, {name}, {layout.any_strides}, {layout.written})"
            lines.append(f"if {doubt}: {check}")
        if any(strides in _inputs(rule) for rule in self._waiting):
            self._known.add(strides)
            yield from lines
        elif len(lines) > 1:
            yield f"if not {name}.is_contiguous():"
            yield from (f"    {line}" for line in lines)

    def _allowed_dtypes(self, layout: Layout) -> str:
        if not any(isinstance(dtype, str) for dtype in layout.dtypes):
            return self._constant(layout.dtypes)
        each = [f"{d}_dtype" if isinstance(d, str) else self._constant(d) for d in layout.dtypes]
        return f"({', '.join(each)},)"

    def _shape(self, name: str, sizes: list[str]) -> Generator[str, None, list[str]]:
        """Returns the variable that holds each size."""
        targets, mismatches, needed, free = [], [], [], []
        for axis, size in enumerate(sizes):
            targets.append(f"_size{axis}")
            if size == "_":
                needed.append("any")
                free.append(axis)
            elif size.isidentifier() and size not in self._known:
                self._known.add(size)
                targets[-1] = size
                needed.append(size)
                free.append(axis)
            else:
                at_least, expression = size.startswith(">="), size.removeprefix(">=").strip()
                mismatches.append(f"_size{axis} {'<' if at_least else '!='} ({expression})")
                needed.append(f"{'at least ' * at_least}{{{expression}}}")
        got = f"{name} has shape {{list({name}.shape)}}"
        yield f"try: {', '.join(targets)}, = {name}.shape"
        wrong_rank = f"{got}, but must have {len(sizes)} dimensions: [{', '.join(sizes)}]"
        yield f"except ValueError: raise _ArgumentError(f{wrong_rank!r}) from None"
        if mismatches:
            yield _fail(" or ".join(mismatches), f"{got}, but must have [{', '.join(needed)}]")
        for axis in free:
            yield _enforce(Limit(name, targets[axis]), f"shape[{axis}]")
        return targets

    def _gradients(self, tensors: list[Parameter]) -> None:
        if tensors:
            tests = [f"{p.name} is not None and " * p.optional + f"{p.name}.requires_grad" for p in tensors]
            named = ", ".join(f"{p.name}={p.name}" for p in tensors)
            self.lines.append(f"if _grad_enabled() and ({' or '.join(tests)}): _refuse_gradients({named})")


def _refuse_gradients(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise ArgumentError(f"{name} {NO_BACKWARD}")


def _fail(condition: str, message: str) -> str:
    return f"if {condition}: raise _ArgumentError(f{message!r})"


def _not_nested(strides: str, axes: list[tuple[int, str]]) -> str:
    """A condition that is false if the last of `axes` has stride 1, and each other steps over the next."""
    if not axes:
        return "True"
    overlaps = [
        f"{strides}[{outer}] < {strides}[{inner}] * {size}" for (outer, _), (inner, size) in pairwise(axes)
    ]
    return " or ".join([f"{strides}[{axes[-1][0]}] != 1", *overlaps])


def _inputs(rule: Rule | Limit) -> list[str]:
    if isinstance(rule, Limit):
        return [node.id for node in ast.walk(ast.parse(rule.expression)) if isinstance(node, ast.Name)]
    return list(inspect.signature(rule).parameters)


def _enforce(limit: Limit, label: str) -> str:
    message = (
        f"{limit.argument} is too large: {label} is {{{limit.expression}}}, but must be at most {limit.most}"
    )
    return _fail(f"{limit.expression} > {limit.most}", message)


def _may_be_floating(parameter: Parameter) -> bool:
    dtypes = parameter.layout.dtypes if parameter.layout else ()
    return not dtypes or any(isinstance(dtype, str) or dtype.is_floating_point for dtype in dtypes)


def _plain_scalar(name: str, value: Any, kind: type) -> Any:
    """The built-in twin of a NumPy scalar or the like. A tensor is refused: reading it would stall."""
    fits = isinstance(value, _SCALAR_KINDS[kind]) and not isinstance(value, bool)
    if not fits or (kind is bool and value not in (0, 1)):
        got = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
        raise ArgumentError(f"{name} is {got}, but must be of type {kind.__name__}")
    return kind(value)


def _wrong_dtype(name: str, tensor: torch.Tensor, allowed: tuple[torch.dtype, ...]) -> ArgumentError:
    needed = " or ".join(map(str, allowed))
    return ArgumentError(f"{name} has dtype {tensor.dtype}, but must have {needed}")


def _check_strides(name: str, tensor: torch.Tensor, any_strides: bool, written: bool) -> None:
    strides, shape = tensor.stride(), tensor.shape
    if not any_strides and strides and strides[-1] != 1 and shape[-1] > 1:
        raise ArgumentError(f"{name} has strides {strides}, but its last stride must be 1")
    if written:
        span = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < span:
                raise ArgumentError(
                    f"{name} has shape {list(shape)} and strides {strides}, but it is written, "
                    "so it must not overlap itself"
                )
            span += stride * (size - 1)
