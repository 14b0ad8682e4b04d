"""The backend × device × op × case matrix."""

import contextlib
import fnmatch
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from .. import _registry
from .._device import describe, find_devices
from .._errors import describe_error
from .._selection import Candidate, Route
from ._case import Case, Size, Skip, cases_of
from ._harness import check_case

_KEPT_GPU_BYTES = 2**30


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    error: float | None = None
    """The worst error of a case that passed, as a share of the largest value."""
    message: str = ""
    cause: Exception | None = None


@dataclass(frozen=True)
class Target:
    """One op of one backend, on a device that the backend supports."""

    backend: str
    device: torch.device
    op: str

    def __str__(self) -> str:
        return f"{self.backend}-{self.device}-{self.op}"

    def candidates(self) -> list[Candidate]:
        return Route(self.op, describe(self.device), self.backend).candidates


@dataclass(frozen=True)
class Cell:
    target: Target
    case: Case

    def __str__(self) -> str:
        return f"{self.target}-{self.case.name}"

    @property
    def options(self) -> str:
        """What selects this cell alone, for `dispatch check` or pytest."""
        target = self.target
        words = ["--backend", target.backend, "--device", str(target.device), "--op", target.op]
        size = ["--size", self.case.size.name.lower()] if self.case.size > Size.SMALL else []
        return shlex.join([*words, "--case", self.case.name, *size])

    def run(self) -> Outcome:
        device = self.target.device
        try:
            for candidate in self.target.candidates():
                if candidate.broken:  # To the dispatcher this is a refusal, but it must not pass as a skip.
                    raise AssertionError(candidate.refusal)
            return Outcome("passed", check_case(self.case, self.target.backend, device))
        except Skip as skip:
            return Outcome("skipped", message=str(skip))
        except AssertionError as mismatch:
            return Outcome("failed", message=str(mismatch))
        except Exception as error:
            return Outcome("failed", message=describe_error(error), cause=error)
        finally:
            # Some cases span gigabytes, and several processes may share the card.
            if device.type == "cuda" and torch.cuda.memory_reserved(device) > _KEPT_GPU_BYTES:
                with contextlib.suppress(RuntimeError):  # After a fault, keep the outcome that reports it.
                    torch.cuda.empty_cache()


def targets(
    backends: Collection[str] = (), ops: Collection[str] = (), devices: Collection[str] = ()
) -> tuple[list[Target], list[str]]:
    """What can run on this machine, and why each other backend and device cannot. Empty means all."""
    chosen = [_registry.find_backend(name) for name in dict.fromkeys(backends)] or _registry.backends()
    names = [_registry.find_op(name).name for name in dict.fromkeys(ops)] or list(_registry.OPS)
    found, refusals = [], dict[str, None]()
    for backend in chosen:
        for device in find_devices(devices):
            for op in filter(backend.ops.__contains__, names):
                target = Target(backend.name, device, op)
                candidates = target.candidates()
                if any(candidate.implementation or candidate.broken for candidate in candidates):
                    found.append(target)
                else:
                    refusals[f"{backend.name} on {device}: {candidates[0].refusal}"] = None
    return found, list(refusals)


def cells(target: Target, patterns: Collection[str] = (), size: Size | None = None) -> Iterator[Cell]:
    """The cases whose names match a pattern, up to `size`, or else up to what suits the device."""
    limit = size or (Size.MEDIUM if target.device.type == "cpu" else Size.PRODUCTION)
    for case in cases_of(target.op):
        if case.size <= limit and any(fnmatch.fnmatchcase(case.name, p) for p in patterns or ["*"]):
            yield Cell(target, case)
