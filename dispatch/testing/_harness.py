"""All that one case demands of one backend."""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

from .._backend import Implementation
from .._environment import debugging
from .._errors import BackendError
from .._registry import REFERENCE, find_backend
from .._selection import use
from ..arguments import BF16
from ..formats import bits
from ._case import Case, Skip
from ._compare import judge
from ._draw import default_dtype
from ._streams import on_streams
from ._tolerance import Outputs
from ._trial import Trial
from .expectations import Exact, describe_cells

_REFERENCE_READS_LENGTHS = {"index_score_prefill", "index_select_prefill", "summary_select_prefill"}
"""The reference loops over these ops' requests on the host, so a graph cannot capture it."""


def check_case(case: Case, backend: str, device: torch.device | str = "cpu") -> float:
    """Returns the worst error. Raises `AssertionError` on a mismatch, and `Skip` if the backend declines."""
    if debugging() and not case.in_range:
        raise Skip("DISPATCH_DEBUG refuses the values of this case")
    arguments, watched = case.arguments(torch.device(device))
    trial = Trial(case.op, (), arguments, watched)
    try:
        _, implementation = trial.choose(backend)
    except BackendError as refusal:
        # To the dispatcher, an argument check that raises is a refusal. It must not pass as a skip.
        for candidate in find_backend(backend).implementations(case.op):
            if callable(declines := candidate.imported().declines):
                declines(*trial.args, **trial.kwargs)
        raise Skip(str(refusal)) from None
    answer, launch = trial.answer(), trial.launcher(implementation)
    if case.exact:
        expectations = {name: Exact(want=want) for name, want in answer.after.items()}
    else:
        expectations = trial.tolerance.expectations(answer)
    first = answer.after if backend == REFERENCE else trial.run(launch)
    verdict = judge(expectations, first)
    if verdict.mismatch:
        allowed = "exact, in this case" if case.exact else trial.tolerance.statement
        raise AssertionError(f"{verdict.mismatch}\ntolerance: {allowed}")

    def dispatched() -> Any:
        with use(backend), _must_enter(implementation), _ambient_low_precision(trial.device):
            return trial.op.call(**arguments)

    if moved := _moved(expectations, first, trial.run(dispatched)):
        unsteady = _moved(expectations, first, trial.run(launch))
        cause = "" if unsteady else ", under autocast, TF32 and a default dtype of bf16"
        raise AssertionError(f"on a second run{cause}: {moved}")
    if trial.device.type == "cuda":
        capturable = backend != REFERENCE or case.op not in _REFERENCE_READS_LENGTHS
        for how, outputs in on_streams(trial, launch, case.captured_with, capture=capturable):
            if moved := _moved(expectations, first, outputs):
                raise AssertionError(f"{how}: {moved}")
    return verdict.error


def _moved(expectations: Mapping[str, Exact], first: Outputs, again: Outputs) -> str | None:
    for name, expectation in expectations.items():
        if not torch.equal(bits(first[name]), bits(again[name])):
            moved = expectation.specified(first[name]) != expectation.specified(again[name])
            if moved.any():
                return f"the bits moved: {describe_cells(name, moved, again[name], first[name])}"
    return None


@contextmanager
def _ambient_low_precision(device: torch.device) -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        castable = torch.amp.is_autocast_available(device.type)
        with default_dtype(BF16), torch.autocast(device.type, BF16) if castable else nullcontext():
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


@contextmanager
def _must_enter(implementation: Implementation) -> Iterator[None]:
    """Watches for the implementation's own frame. One that is not written in Python has none."""
    run: Any = implementation.run
    while isinstance(run, functools.partial):
        run = run.func
    code = getattr(run, "__code__", None) or getattr(type(run).__call__, "__code__", None)
    profiler, entered = sys.getprofile(), code is None

    def watch(frame: FrameType, event: str, argument: object) -> None:
        nonlocal entered
        if frame.f_code is code:
            entered = True
            sys.setprofile(profiler)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(profiler)
    if not entered:
        raise AssertionError(f"the dispatcher chose {implementation.name}, but it never ran")
