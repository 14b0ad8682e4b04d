"""The errors and warnings that the library raises."""

import difflib
import re
import warnings
from collections.abc import Iterable

PLUGIN_FAULTS = (Exception, SystemExit)
"""What a plugin's code may raise at the cost of a warning."""

_warned: set[str] = set()


class DispatchWarning(UserWarning):
    """A plugin is broken, or a call takes a slow path, such as the reference backend on a GPU."""


class BackendError(ValueError, RuntimeError):
    """No backend, or not the one that was named, can take a call."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is unknown, with the near names, or all names where none is near."""
    names = sorted(known)
    near = difflib.get_close_matches(str(name), names)
    hint = f"did you mean {' or '.join(near)}?" if near else f"known: {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def warn_once(message: str) -> None:
    cause = re.sub(r"\b\d+\b", "", message)  # A reason may quote a size that changes with every step.
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, DispatchWarning, stacklevel=2)
