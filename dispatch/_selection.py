"""Chooses the implementation for a call: by the tensors' device once, then by the arguments each time."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, cast

from . import _registry
from ._backend import Backend, Implementation
from ._device import Device
from ._errors import PLUGIN_FAULTS, BackendError, describe_error, warn_once
from ._self_check import SelfCheck, self_check

named_backend: ContextVar[str | None] = ContextVar("dispatch.use", default=None)


@contextmanager
def use(backend: str) -> Iterator[None]:
    """Run every op of this thread or task on one backend. A call that it cannot take is an error."""
    token = named_backend.set(_registry.find_backend(backend).name)
    try:
        yield
    finally:
        named_backend.reset(token)


@contextmanager
def registered(backend: Backend) -> Iterator[Backend]:
    """Add a backend to the whole process for the length of the block, with no package to install."""
    with _registry.lock:
        for op in backend.ops:
            _registry.find_op(op)
        _registry.plugins().add(backend)
        _registry.forget_routes()
    try:
        yield backend
    finally:
        with _registry.lock:
            del _registry.plugins().backends[backend.name]
            _registry.forget_routes()


@dataclass(frozen=True)
class Explanation:
    """Which backend takes a call, and why each of the others does not."""

    op: str
    device: Device
    backend: str | None
    """None if the call would fail for want of a backend."""
    implementation: Implementation | None
    reasons: Mapping[str, str]

    def __str__(self) -> str:
        choice = f"{self.backend} ({self.implementation.name})" if self.implementation else "no backend"
        others = "".join(f"\n  {name}: {reason}" for name, reason in self.reasons.items())
        return f"{self.op} on {self.device}: {choice}{others}"


class Candidate(NamedTuple):
    backend: str
    implementation: Implementation | None
    refusal: str | None = None
    """Why there is no implementation for this device."""
    broken: bool = False
    check: SelfCheck | None = None
    """What the implementation has yet to pass."""

    @property
    def sure(self) -> bool:
        return bool(self.implementation and not self.implementation.declines and not self.check)


class Route:
    """The candidates for one op on one device, in order. Those after a sure taker are never imported."""

    def __init__(self, op: str, device: Device, named: str | None) -> None:
        self.op, self.device = op, device
        self.named = named or backend_of_process()
        self.candidates: list[Candidate] = []
        self.passed_over: dict[str, str] = {}
        self._silent: dict[int, Implementation] = {}
        """By their place, the takers that have no warning left to give."""
        if self.named:
            _registry.find_backend(self.named)
        settled = False
        for backend in _registry.backends():
            if self.named not in (None, backend.name):
                self.passed_over[backend.name] = f"{self.named} was named by use() or DISPATCH_BACKEND"
            elif settled or (backend.priority < 0 and not self.named):
                self.passed_over[backend.name] = f"lower priority ({backend.priority})"
            else:
                for candidate in _candidates(backend, op, device):
                    self.candidates.append(candidate)
                    if settled := candidate.sure:
                        break

    def explain(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Explanation:
        return self._explanation(self._refusals(args, kwargs))

    def choose(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Implementation:
        """What `explain` names, or an error. Warns of a slow fallback or a broken backend on the way."""
        refusals = self._refusals(args, kwargs)
        if taker := self._silent.get(len(refusals)):
            return taker
        for backend, _, _, _, check in self.candidates[len(refusals) : len(refusals) + 1]:
            if check and check.run(args, kwargs):
                self.candidates[len(refusals)] = Candidate(backend, None, check.fault, broken=True)
                return self.choose(args, kwargs)
        return self._announce(refusals)

    def runner(self) -> Callable[..., None]:
        """The function that calls go to: the implementation itself, unless the arguments matter."""
        if any(c.implementation and not c.sure for c in self.candidates):
            return self._choose_and_run
        return cast(Callable[..., None], self.choose((), {}).run)

    def _choose_and_run(self, *args: Any, out: Any = None, **kwargs: Any) -> None:
        run: Any = self.choose(args, kwargs).run
        if out is not None:
            kwargs["out"] = out
        run(*args, **kwargs)

    def _refusals(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
        """Selection itself: why each candidate before the taker turns the call down."""
        refusals = []
        for backend, implementation, refusal, _, _ in self.candidates:
            declines: Any = implementation and implementation.declines
            if declines:
                try:
                    refusal = declines(*args, **kwargs)
                except Exception as error:
                    refusal = f"its argument check raised {describe_error(error)}"
                    if not self.named:
                        self._warn_of_skip(backend, refusal)
            if not refusal:
                break
            refusals.append(refusal)
        return refusals

    def _explanation(self, refusals: list[str]) -> Explanation:
        reasons: dict[str, str] = {}
        for (backend, *_), refusal in zip(self.candidates, refusals, strict=False):
            reasons[backend] = f"{reasons[backend]}; {refusal}" if backend in reasons else refusal
        if len(refusals) == len(self.candidates):
            return Explanation(self.op, self.device, None, None, reasons | self.passed_over)
        chosen, *later = self.candidates[len(refusals) :]
        reasons |= {candidate.backend: f"comes after {chosen.backend} in priority" for candidate in later}
        reasons.pop(chosen.backend, None)
        return Explanation(
            self.op, self.device, chosen.backend, chosen.implementation, reasons | self.passed_over
        )

    def _announce(self, refusals: list[str]) -> Implementation:
        choice = self._explanation(refusals)
        if choice.implementation is None:
            raise BackendError(self._no_taker(choice))
        if choice.backend == _registry.REFERENCE and not self.named and self._on_accelerator():
            causes = [
                f"{name}: {why}" for name, why in choice.reasons.items() if name not in self.passed_over
            ]
            cause = "; ".join(causes) or "no faster backend is installed"
            warn_once(f"{self.op} runs on the slow reference backend on {self.device.type}: {cause}")
        else:
            for candidate in self.candidates:
                if candidate.broken:
                    self._warn_of_skip(candidate.backend, candidate.refusal)
            self._silent[len(refusals)] = choice.implementation
        return choice.implementation

    def _warn_of_skip(self, backend: str, fault: str | None) -> None:
        warn_once(f"{self.op} skips backend {backend}: {fault}")

    def _on_accelerator(self) -> bool:
        return self.device.type not in ("cpu", "meta")

    def _no_taker(self, choice: Explanation) -> str:
        if self.named:
            return f"{self.op}: backend {self.named} cannot take this call: {choice.reasons[self.named]}"
        if not choice.reasons:
            return f"{self.op}: no backend is installed; install {_registry.DISTRIBUTION} with pip"
        return str(choice)


def _candidates(backend: Backend, op: str, device: Device) -> Iterator[Candidate]:
    implementations = backend.implementations(op)
    try:
        refusal = backend.unsupported(device) if backend.unsupported else None
        unfit = [each.unsupported(device) if each.unsupported else None for each in implementations]
    except PLUGIN_FAULTS as error:
        yield Candidate(backend.name, None, f"its device check raised {describe_error(error)}", broken=True)
        return
    if refusal or not implementations:
        yield Candidate(backend.name, None, refusal or f"does not implement {op}")
        return
    for implementation, refusal in zip(implementations, unfit, strict=True):
        if refusal:
            yield Candidate(backend.name, None, refusal)
            continue
        try:
            imported = implementation.imported()
        except PLUGIN_FAULTS as error:
            refusal = f"importing {implementation.name} raised {describe_error(error)}"
            yield Candidate(backend.name, None, refusal, broken=True)
        else:
            check = self_check(backend, op, imported, device)
            if check and check.fault:
                yield Candidate(backend.name, None, check.fault, broken=True)
            else:
                yield Candidate(backend.name, imported, check=check if check and check.pending else None)


@cache
def backend_of_process() -> str | None:
    return os.environ.get("DISPATCH_BACKEND") or None
