"""Runs one call many times, on any backend, from the same state.

The state is put back in place, not copied elsewhere: so strides, alignment and shared storage stay as the
caller made them, and inputs cost no memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from .._backend import Implementation
from .._errors import BackendError
from .._registry import REFERENCE, find_op
from .._selection import use
from ..formats import bits
from ._bits import first_true, poison, snapshot
from ._tolerance import Answer, Outputs, tolerance_of
from .layouts import Guarded, allocate_guarded


class StrayWrite(AssertionError):
    """A backend changed memory that is none of its outputs."""


class Trial:
    def __init__(
        self,
        op: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        watched: Mapping[str, Guarded] | None = None,
    ) -> None:
        """`watched` holds the arguments whose every byte, and whose surroundings, are checked after a run."""
        self.op, self.tolerance = find_op(op), tolerance_of(op)
        self.device, self.args, self.kwargs = self.op.check(*args, **kwargs)
        self.arguments = self.op.by_name(self.args, self.kwargs)
        given = [p.name for p in self.op.parameters if p.written and self.arguments[p.name] is not None]
        self._written: dict[str, Tensor] = {name: self.arguments[name] for name in given}
        self._watched = dict(watched or {})
        self._out = self._guarded_result() if self.op.result_tensors else None
        self._outputs = self._written | self._results(self._out)
        self._original = {name: snapshot(tensor) for name, tensor in self._outputs.items()}
        self._before = self._original | {
            name: poison(snapshot(self._original[name]))
            for name in self.tolerance.overwritten
            if name in self._written and not self._shares_storage(name)
        }
        self._windows = {name: guarded.window.clone() for name, guarded in self._watched.items()}

    def choose(self, backend: str | None) -> tuple[str, Implementation]:
        """What the dispatcher picks for this call, from one backend or from all."""
        with use(backend) if backend else nullcontext():
            choice = self.op.route(self.device).explain(self.args, self.kwargs)
        if choice.backend is None or choice.implementation is None:
            raise BackendError(f"{backend}: {choice.reasons[backend]}" if backend else str(choice))
        return choice.backend, choice.implementation

    def launcher(self, implementation: Implementation) -> Callable[[], None]:
        """Calls the implementation as the dispatcher does, but with guarded results."""
        out = {"out": self._out} if self.op.result_tensors else {}
        return partial(cast(Callable[..., None], implementation.run), *self.args, **self.kwargs, **out)

    def run(self, launch: Callable[[], Any]) -> Outputs:
        """The outputs that `launch` leaves. A result that it returns stands in for the guarded one."""
        with self.undone():
            _assign(self._outputs, self._before)
            outputs = self._outputs | self._results(launch())
            outputs = {name: snapshot(tensor) for name, tensor in outputs.items()}
        self._require_no_stray_write()
        return outputs

    def answer(self) -> Answer:
        after = self.run(self.launcher(self.choose(REFERENCE)[1]))
        return Answer(SimpleNamespace(**self.arguments), self._before, after)

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            _assign(self._outputs, self._original)

    def _guarded_result(self) -> Any:
        plain = self.op.allocate(*self.args, **self.kwargs)
        stand_ins = {}
        for name, tensor in self._results(plain).items():
            self._watched[name] = allocate_guarded(
                tensor.shape, tensor.stride(), 0, tensor.dtype, self.device
            )
            stand_ins[id(tensor)] = poison(self._watched[name].tensor)
        return tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), plain)

    def _results(self, result: Any) -> dict[str, Tensor]:
        """The tensors of a result, less those that are arguments handed back."""
        arguments = {id(value) for value in self.arguments.values()}
        return {
            f"result{keystr(path)}": leaf
            for path, leaf in tree_leaves_with_path(result)
            if isinstance(leaf, Tensor) and id(leaf) not in arguments
        }

    def _shares_storage(self, name: str) -> bool:
        tensors = [value for value in self.arguments.values() if isinstance(value, Tensor)]
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return addresses.count(self.arguments[name].untyped_storage().data_ptr()) > 1

    def _require_no_stray_write(self) -> None:
        """With the outputs put back, any byte that still differs was not the backend's to write."""
        for name, guarded in self._watched.items():
            window, tensor = guarded.window, guarded.tensor
            if not torch.equal(window, self._windows[name]):
                at = first_true(window != self._windows[name])
                byte = sum(index * stride for index, stride in zip(at, window.stride(), strict=True))
                element = byte // tensor.element_size() - tensor.storage_offset()
                what = (
                    "memory outside the output" if name in self._outputs else "memory in or round the input"
                )
                raise StrayWrite(
                    f"{what} {name} was written, at offset {element} from its first element "
                    f"(shape {list(tensor.shape)}, strides {tensor.stride()})"
                )


def run_reference(op: str, *args: Any, **kwargs: Any) -> Any:
    """For a rule that needs the scores behind a selection. Unlike a dispatched call, it checks no values."""
    declared = find_op(op)
    device, args, kwargs = declared.check(*args, **kwargs)
    with use(REFERENCE):
        run = declared.route(device).runner()
    if declared.result_tensors:
        kwargs["out"] = declared.allocate(*args, **kwargs)
    run(*args, **kwargs)
    return kwargs.get("out")


def _assign(tensors: Outputs, values: Outputs) -> None:
    for name, tensor in tensors.items():
        bits(tensor).copy_(bits(values[name]))
