"""Makes each op a `torch.ops.dispatch` op, which is entered only while torch traces a call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._checks import NO_BACKWARD
from ._parameters import Parameter
from ._views import base_of, view_of

if TYPE_CHECKING:
    from ._declaration import Op

_library = torch.library.Library("dispatch", "FRAGMENT")
# Integers are symbolic, or each new length would recompile.
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
# torch's functionalisation has an argument of this name, and crashes on an op that has it too.
_SCHEMA_NAMES = {"mode": "mode_name"}


def register(op: "Op") -> Callable[..., Any]:
    """Define the torch op. Returns its caller, which takes all of the op's arguments by position."""
    if any(p.is_handle for p in op.parameters):
        return _outside_the_graph(op)
    parameters = [p for p in op.parameters if p.type is not object]
    names = [p.name for p in parameters]

    def run(values: Sequence[Any]) -> Any:
        result = op.call_eagerly(*values)
        return None if result is None else _new_tensors(result, values)

    def fake(values: Sequence[Any]) -> Any:
        result = op.allocate(**dict(zip(names, values, strict=True)))
        return None if result is None else _new_tensors(result, values)

    if any(p.written for p in parameters):
        _define_mutating(op, parameters, run, fake)
    else:
        kernels = _with_defaults(parameters, run), _with_defaults(parameters, fake)
        _define(_public_schema(op, parameters), *kernels)
    return _caller(op, parameters)


def _outside_the_graph(op: "Op") -> Callable[..., Any]:
    """No schema can hold a handle, so its op breaks the graph and runs eagerly."""

    def call(*values: Any) -> Any:
        return op.call_eagerly(**op.by_name(values, {}))

    return torch._disable_dynamo(call)  # `torch.compiler.disable` would import Dynamo now.


def _caller(op: "Op", parameters: list[Parameter]) -> Callable[..., Any]:
    # Dynamo traces `call`, so it closes over plain values only.
    torch_op = getattr(torch.ops.dispatch, op.name).default
    op_name, allocate, has_result = op.name, op.allocate, op.result_tensors > 0
    all_names = tuple(p.name for p in op.parameters)
    positional = tuple(p.name for p in parameters if not p.keyword_only)
    keywords = tuple((p.name, _schema_name(p)) for p in parameters if p.keyword_only)

    def call(*values: Any) -> Any:
        given = dict(zip(all_names, values, strict=True))
        for name, value in given.items():
            # The torch op runs with grad mode off, where it would cut the graph in silence.
            if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{op_name}: {name} {NO_BACKWARD}")
        new = torch_op(*[given[name] for name in positional], **{key: given[name] for name, key in keywords})
        return _assemble(allocate(**given), new, values) if has_result else None

    return call


def _assemble(template: Any, new: Tensor | Sequence[Tensor], arguments: Sequence[Any]) -> Any:
    """The op's result: `template`, with the torch op's tensors in place of those that it allocated."""
    leaves, structure = pytree.tree_flatten(template)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for place, tensor in zip(places, [new] if isinstance(new, Tensor) else new, strict=True):
        if not _is_one_of(leaves[place], arguments):
            leaves[place] = tensor
    return pytree.tree_unflatten(leaves, structure)


def _new_tensors(result: Any, arguments: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
    """A torch op may not return an argument, so such a result becomes an empty stand-in."""
    given = set(map(id, arguments))
    new = [tensor.new_empty(0) if id(tensor) in given else tensor for tensor in _tensors_of(result)]
    return new[0] if len(new) == 1 else tuple(new)


def _tensors_of(result: Any) -> list[Tensor]:
    """It runs in every compiled call, where `pytree` would cost as much as the checks."""
    tensors = []
    for part in result if isinstance(result, tuple) else (result,):
        if isinstance(part, Tensor):
            tensors.append(part)
        elif isinstance(part, tuple):
            tensors += _tensors_of(part)
    return tensors


def _is_one_of(tensor: Tensor, values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) and value is tensor for value in values)


Kernel = Callable[[Sequence[Any]], Any]
"""Takes a value for each of the schema's parameters."""


def _define_mutating(op: "Op", parameters: list[Parameter], run: Kernel, fake: Kernel) -> None:
    """Define an outer op with the public signature, which decomposes into one that Inductor gets right."""
    written = [place for place, p in enumerate(parameters) if p.written]

    def on_views(kernel: Kernel) -> Callable[..., Any]:
        def rebuild(*given: Any) -> Any:
            values = list(given[: len(parameters)])
            for at, place in enumerate(written, len(parameters)):
                values[place] = view_of(values[place], given[at])
            return kernel(values)

        return rebuild

    # Inductor can write a mutated view at the wrong offset. So this op mutates whole tensors,
    # and is told where each view lies.
    geometries = [f"SymInt[] {parameters[place].name}_view" for place in written]
    schema = _schema(f"{op.name}_on_bases", [*map(_schema_argument, parameters), *geometries], op)
    on_bases = _define(schema, on_views(run), on_views(fake))

    # Inductor crashes on a mutating op that is given nothing to mutate.
    if all(parameters[place].optional for place in written):
        arguments = [_schema_argument(replace(p, layout=None)) for p in parameters]
        schema = _schema(f"{op.name}_pure", arguments, op)
        pure = _define(schema, lambda *values: run(values), lambda *values: fake(values))

    def decompose(given: Sequence[Any]) -> Any:
        if all(given[place] is None for place in written):
            return pure(*given)
        values, geometries, copied = list(given), [], []
        for place in written:
            values[place], geometry = base_of(given[place])
            geometries.append(geometry)
            if values[place] is None and given[place] is not None:
                values[place] = _copy(given[place])
                copied.append(place)
        result = on_bases(*values, *geometries)
        for place in copied:
            given[place].copy_(values[place])
        return result

    _library.define(_public_schema(op, parameters))
    _library.impl(op.name, _with_defaults(parameters, decompose), "CompositeImplicitAutograd")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    name = _library.define(schema, tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dispatch::{name}", fake, lib=_library)
    return getattr(torch.ops.dispatch, name).default


# An op of our own, because Inductor takes a `clone` away again.
_copy = _define("_copy(Tensor tensor) -> Tensor", torch.clone, torch.empty_like)


def _with_defaults(parameters: list[Parameter], kernel: Kernel) -> Callable[..., Any]:
    """torch leaves out the arguments that have their default value."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return kernel([*args, *(kwargs.get(_schema_name(p), p.default) for p in parameters[len(args) :])])

    return call


def _public_schema(op: "Op", parameters: list[Parameter]) -> str:
    arguments: list[str] = []
    for parameter in parameters:
        if parameter.keyword_only and "*" not in arguments:
            arguments.append("*")
        has_default = parameter.default is not inspect.Parameter.empty
        arguments.append(_schema_argument(parameter) + f"={parameter.default!r}" * has_default)
    return _schema(op.name, arguments, op)


def _schema(name: str, arguments: list[str], op: "Op") -> str:
    return f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * op.result_tensors)})"


def _schema_argument(parameter: Parameter) -> str:
    alias = f"({parameter.name}!)" * parameter.written
    return f"{_SCHEMA_TYPES[parameter.type]}{alias}{'?' * parameter.optional} {_schema_name(parameter)}"


def _schema_name(parameter: Parameter) -> str:
    return _SCHEMA_NAMES.get(parameter.name, parameter.name)
