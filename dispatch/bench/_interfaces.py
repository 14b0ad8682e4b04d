"""The ways to call an op. Each takes its name and an example call, and returns a function to call."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .. import _calls, ops

Function = Callable[..., Any]


class _Layer(torch.nn.Module):
    def __init__(self, op: str) -> None:
        super().__init__()
        self.op = op

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _calls.op(self.op, *args, **kwargs)


def _compiled(op: str, *_: object, dynamic: bool) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _calls.op(op, *args, **kwargs)

    # Dynamo keeps its graphs on the code object. With a copy, one op's guards do not slow another's calls.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, fullgraph=True, dynamic=dynamic)


def _exported(op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Function:
    program = torch.export.export(_Layer(op), (args, dict(kwargs))).module()
    return lambda *args, **kwargs: program(args, kwargs)


INTERFACES: dict[str, Callable[[str, tuple[Any, ...], Mapping[str, Any]], Function]] = {
    "dispatch.op": lambda op, *_: partial(_calls.op, op),
    "dispatch.ops": lambda op, *_: getattr(ops, op),
    "static": partial(_compiled, dynamic=False),
    "dynamic": partial(_compiled, dynamic=True),
    "exported": _exported,
}
