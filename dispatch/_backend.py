"""What a plugin hands to the library."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ._device import Device

Function = Callable[..., Any] | str
"""A callable, or a "module:name" that is imported on first use."""


@dataclass(frozen=True)
class Implementation:
    """One way to compute an op."""

    run: Function
    """Gets the op's checked arguments, plus `out=` if the op has a result, and fills the outputs."""
    declines: Function | None = None
    """Gets the op's checked arguments on every call. Returns why it cannot take them, or None."""
    warmup: Function | None = None
    """Gets a call that takes no arguments and does `run`. Compiles what that would need, running nothing."""
    unsupported: Callable[[Device], str | None] | None = None
    """Like the backend's, for this implementation alone. It is asked before anything is imported."""

    def imported(self) -> "Implementation":
        names = {role: name for role, name in vars(self).items() if isinstance(name, str)}
        functions = {role: pkgutil.resolve_name(name) for role, name in names.items()}
        for role, function in functions.items():
            if not callable(function):
                raise TypeError(f"{names[role]} is not callable")
        return replace(self, **functions)

    @property
    def name(self) -> str:
        if isinstance(self.run, str):
            return self.run
        named = self.run if hasattr(self.run, "__qualname__") else type(self.run)
        return f"{named.__module__}:{named.__qualname__}"


@dataclass(frozen=True)
class Backend:
    """A named set of implementations. The highest priority that accepts a call runs it."""

    name: str
    priority: int
    """The reference is 0, and the built-in GPU backends are 100. Below 0, a backend runs only by name."""
    ops: Mapping[str, Function | Implementation | Sequence[Function | Implementation]]
    """For each op, an implementation, or several to be tried in order."""
    unsupported: Callable[[Device], str | None] | None = None
    """Returns why the backend cannot serve a device, or None. It is asked once for each device and op."""
    tested_on: Collection[str] | None = None
    """If given, the architectures on which the parity matrix has really run. On any other, each
    implementation must pass one small case before its first call, or it is disabled."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a backend's name must be a non-empty string, got {self.name!r}")
        if not isinstance(self.priority, int | float):
            raise ValueError(f"backend {self.name!r}: priority must be a number, got {self.priority!r}")
        for op in self.ops:
            for implementation in self.implementations(op):
                if not (isinstance(implementation.run, str) or callable(implementation.run)):
                    raise ValueError(
                        f"backend {self.name!r}: {op} must be a callable or a 'module:name', "
                        f"got {implementation.run!r}"
                    )

    def implementations(self, op: str) -> list[Implementation]:
        entry = self.ops.get(op, ())
        entries = entry if isinstance(entry, list | tuple) else [entry]
        return [e if isinstance(e, Implementation) else Implementation(cast(Function, e)) for e in entries]
