"""On an architecture where a backend has never been tested, each implementation must first pass one case."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from . import _registry
from ._backend import Backend, Implementation
from ._device import Device, is_capturing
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
        call = op.by_name(args, kwargs)
        device = next(value.device for value in call.values() if isinstance(value, torch.Tensor))
        if is_capturing(device):
            raise RuntimeError(
                f"{self.op}: {self.implementation.name} checks itself on first use on {self.arch}, which "
                f"cannot happen inside a graph capture; call dispatch.warmup({self.op!r}, ...) before it"
            )
        from .testing._self_trial import mismatch_on_a_case_like  # Only an untried card pays for the kit.

        try:
            op.warm_up(self.implementation, args, kwargs)
            return mismatch_on_a_case_like(call, self.op, self.implementation, device)
        except torch.OutOfMemoryError:  # It says nothing about the implementation.
            raise
        except Exception as error:
            return describe_error(error)


_check_of = cache(SelfCheck)


def self_check(backend: Backend, op: str, implementation: Implementation, device: Device) -> SelfCheck | None:
    """None if the backend has been tested on the device's architecture, or makes no such list."""
    if backend.tested_on is None or device.arch in backend.tested_on:
        return None
    return _check_of(op, implementation, device.arch)
