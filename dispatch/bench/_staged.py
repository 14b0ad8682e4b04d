"""Lets another library's kernel be a backend, without being timed on our formats and calling convention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ._timing import Launch


class Steps(NamedTuple):
    launch: Launch
    """The kernel's own work. Only this is timed."""
    finish: Callable[[Any], Any] = lambda result: result
    """Gets what `launch` returned. Writes any output that `launch` did not, and returns the op's result."""


class Staged:
    """Makes an implementation of a function that takes an op's arguments and prepares `Steps`."""

    def __init__(self, prepare: Callable[..., Steps]) -> None:
        functools.update_wrapper(self, prepare)
        self.prepare = prepare

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> None:
        launch, finish = self.prepare(*args, **kwargs)
        result = finish(launch())
        if out is not None:
            for target, source in zip(tree_leaves(out), tree_leaves(result), strict=True):
                if isinstance(target, Tensor) and target is not source:
                    target.copy_(source)
