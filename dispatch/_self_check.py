"""On an architecture where a backend has never been tested, each implementation must first pass one case."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import torch

from . import _registry
from ._backend import Backend, Implementation
from ._device import Device
from ._errors import describe_error


class SelfCheck:
    """One implementation on one architecture. It is tried once in a process."""

    def __init__(self, op: str, implementation: Implementation, arch: str | None) -> None:
        self.op, self.implementation, self.arch = op, implementation, arch
        self.pending = True
        self.fault: str | None = None

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
        """Returns why the implementation must not take this call, or any other. The call is not run."""
        with _registry.lock:
            if self.pending:
                if mismatch := self._try(args, kwargs):
                    self.fault = (
                        f"{self.implementation.name} failed its self-check on {self.arch}: {mismatch}"
                    )
                self.pending = False
        return self.fault

    def _try(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
        op = _registry.find_op(self.op)
        call = dict(zip(op.signature.parameters, args, strict=False)) | dict(kwargs)
        device = next(value.device for value in call.values() if isinstance(value, torch.Tensor))
        if _capturing(device):
            raise RuntimeError(
                f"{self.op}: {self.implementation.name} checks itself on first use on {self.arch}, which "
                f"cannot happen inside a graph capture; call dispatch.warmup({self.op!r}, ...) before it"
            )
        try:
            op.warm_up(self.implementation, args, kwargs)
            with torch.device("cpu"):  # Cases are drawn there, whatever default the caller has set.
                return self._mismatch(call, device)
        except torch.OutOfMemoryError:  # It says nothing about the implementation.
            raise
        except Exception as error:
            return describe_error(error)

    def _mismatch(self, call: Mapping[str, Any], device: torch.device) -> str | None:
        from .testing._compare import judge  # The kit is imported only on an untried card.
        from .testing._trial import Trial

        if not (case := self._case_like(call)):
            return None
        trial = Trial(self.op, (), *case.arguments(device))
        expectations = trial.tolerance.expectations(trial.answer())
        mismatch = judge(expectations, trial.run(trial.launcher(self.implementation))).mismatch
        return mismatch and f"case {case.name}: {mismatch}"

    def _case_like(self, call: Mapping[str, Any]) -> Any:
        """The first small case that the implementation takes, with the call's formats if there is one."""
        from .testing import Size, cases_of

        op, first = _registry.find_op(self.op), None
        declines = cast(Callable[..., str | None], self.implementation.declines or (lambda *_, **__: None))
        for case in cases_of(self.op):
            if case.size is Size.SMALL and case.in_range and not case.layouts:
                arguments, _ = case.arguments(torch.device("cpu"))
                _, args, kwargs = op.check(**arguments)
                if not declines(*args, **kwargs):
                    if _formats(arguments) == _formats(call):
                        return case
                    first = first or case
        return first


_check_of = cache(SelfCheck)


def self_check(backend: Backend, op: str, implementation: Implementation, device: Device) -> SelfCheck | None:
    """None if the backend has been tested on the device's architecture, or makes no such list."""
    if backend.tested_on is None or device.arch in backend.tested_on:
        return None
    return _check_of(op, implementation, device.arch)


def _formats(call: Mapping[str, Any]) -> dict[str, torch.dtype]:
    """The dtypes that pick a kernel's arithmetic: all but those of indices."""
    dtypes = {name: value.dtype for name, value in call.items() if isinstance(value, torch.Tensor)}
    return {name: dtype for name, dtype in dtypes.items() if dtype not in (torch.int32, torch.int64)}


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
