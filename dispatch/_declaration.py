"""`declare`: everything about an op follows from one annotated function."""

import functools
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from . import _registry, _tracing
from ._backend import Implementation
from ._checks import Checks, Rule
from ._device import describe, is_capturing
from ._environment import debugging
from ._parameters import parameters_of, result_tensor_count
from ._selection import Route, named_backend
from .arguments import ArgumentError, Limit

Declared = TypeVar("Declared", bound=Callable[..., Any])
Checked = tuple[torch.device, tuple[Any, ...], dict[str, Any]]


def declare(*rules: Rule | Limit, values: Rule | None = None) -> Callable[[Declared], Declared]:
    """Declare an op, and replace the function by one that dispatches it.

    The signature gives the arguments, annotated from `dispatch.arguments`. The body only allocates
    and returns the result; an op that works in place has none but its docstring. `new_empty` is
    quickest with its sizes as separate arguments.

    Args:
        rules: Checks that the annotations cannot express. Each raises `ArgumentError`. Its parameters
            name what it is given: arguments, sizes, `<tensor>_dtype` and `<tensor>_strides`.
            A `Limit` is a rule too.
        values: Checks values on the device, under `DISPATCH_DEBUG=1`. Its parameters name arguments.
    """

    def register(function: Declared) -> Declared:
        if function.__name__ in _registry.OPS:
            raise ValueError(f"the op {function.__name__!r} is declared already")
        op = _registry.OPS[function.__name__] = Op(function, rules, values)
        return cast(Declared, op.call)

    return register


class Op:
    """A declared op, with the three functions that are written out from its signature."""

    call: Callable[..., Any]
    """What users call."""
    call_eagerly: Callable[..., Any]
    """The same, but it never enters `torch.library`, and takes the torch op's arguments by position."""
    check: Callable[..., Checked]
    """Returns the device and the arguments as a backend gets them, less `out`."""

    def __init__(
        self, function: Callable[..., Any], rules: Sequence[Rule | Limit], values: Rule | None
    ) -> None:
        self.name = function.__name__
        self.allocate = function
        self.signature = inspect.signature(function, eval_str=True)
        self.parameters = parameters_of(function)
        self.result_tensors = result_tensor_count(self.signature.return_annotation)
        self.routes: dict[str | None, dict[torch.device, Callable[..., None]]] = defaultdict(dict)
        """What runs a call, by the backend that `use` names, then by device."""
        self.limits = [rule for rule in rules if isinstance(rule, Limit)]
        self._value_rule = values
        self._write_functions(Checks(self.parameters, rules), _tracing.register(self))

    def route(self, device: torch.device) -> Route:
        return Route(self.name, describe(device), named_backend.get())

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.signature.parameters, args, strict=False), **kwargs)

    def warm_up(
        self, implementation: Implementation, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        if implementation.warmup:
            out = {"out": self.allocate(*args, **kwargs)} if self.result_tensors else {}
            run = functools.partial(cast(Callable[..., None], implementation.run), *args, **kwargs, **out)
            cast(Callable[..., None], implementation.warmup)(run)

    def _find_runner(self, device: torch.device) -> Callable[..., None]:
        with _registry.lock:
            settled = not _registry.plugins().waiting
            run = self.route(device).runner()
            if self._value_rule and debugging() and device.type != "meta":
                run = functools.partial(self._check_values_and_run, self._value_rule, run, device)
            if settled:
                self.routes[named_backend.get()][device] = run
        return run

    def _check_values_and_run(
        self, rule: Rule, run: Callable[..., None], device: torch.device, /, *args: Any, **kwargs: Any
    ) -> None:
        if not is_capturing(device):
            given = self.by_name(args, kwargs)
            try:
                rule(*(given[name] for name in inspect.signature(rule).parameters))
            except ArgumentError as error:
                raise ValueError(f"{self.name}: {error}") from None
        run(*args, **kwargs)

    def _write_functions(self, checks: Checks, call_traced: Callable[..., Any]) -> None:
        positional = [p.name for p in self.parameters if not p.keyword_only]
        keywords = [p.name for p in self.parameters if p.keyword_only]
        header = ", ".join([*positional, *["*"] * bool(keywords), *keywords])
        pairs = ", ".join(f"{name}={name}" for name in keywords)
        passed = ", ".join(filter(None, [*positional, pairs]))
        checked = [
            "try:",
            *(f"    {line}" for line in checks.lines),
            "except _ArgumentError as _error:",
            f"    raise _ArgumentError(f'{self.name}: {{_error}}') from None",
        ]
        run = ["_run = _routes[_named_backend()].get(_device) or _find_runner(_device)"]
        if self.result_tensors:
            run += [f"_out = _allocate({passed})", f"_run({passed}, out=_out)", "return _out"]
        else:
            run += [f"_run({passed})"]
        everything = ", ".join(p.name for p in self.parameters)
        bodies = {
            "call": [f"if _is_compiling(): return _call_traced({everything})", *checked, *run],
            "check": [*checked, f"return _device, ({', '.join(positional)},), dict({pairs})"],
        }
        namespace = checks.namespace | {
            "_is_compiling": torch.compiler.is_compiling,
            "_call_traced": call_traced,
            "_routes": self.routes,
            "_named_backend": named_backend.get,
            "_find_runner": self._find_runner,
            "_allocate": self.allocate,
        }
        ignored = [f"{p.name}=None" for p in self.parameters if p.type is object]
        by_position = ", ".join([*(p.name for p in self.parameters if p.type is not object), *ignored])
        self.call_eagerly = self._compile("call_eagerly", by_position, [*checked, *run], namespace)
        for role, body in bodies.items():
            function = self._compile(role, header, body, namespace)
            function.__defaults__ = self.allocate.__defaults__
            function.__kwdefaults__ = self.allocate.__kwdefaults__
            setattr(self, role, functools.update_wrapper(function, self.allocate))

    def _compile(self, role: str, header: str, body: list[str], names: dict[str, Any]) -> Callable[..., Any]:
        filename, namespace = f"<{self.name}.{role}>", dict(names)
        lines = [f"def {self.name}({header}):\n", *(f"    {line}\n" for line in body)]
        linecache.cache[filename] = (0, None, lines, filename)  # Tracebacks then show the source.
        exec(compile("".join(lines), filename, "exec"), namespace)
        return namespace[self.name]
