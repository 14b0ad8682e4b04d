"""Compares a backend with the reference on one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._tolerance import Outputs
from ._trial import StrayWrite, Trial
from .expectations import Exact, Verdict


@dataclass(frozen=True)
class Agreement:
    op: str
    backend: str
    error: float
    """The worst error, as a share of the largest ordinary value. It is inf if something exact differs."""
    mismatch: str | None
    """The first element outside the op's tolerance, or None if there is none."""

    @property
    def ok(self) -> bool:
        return self.mismatch is None

    def require(self) -> None:
        if not self.ok:
            raise AssertionError(f"{self.op} on {self.backend}: {self}")

    def __str__(self) -> str:
        return self.mismatch or (f"within {self.error:.1e}" if self.error else "exact")


def compare_call(
    op: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, backend: str | None = None
) -> Agreement:
    """Run a call on a backend and on the reference, from the same state, and compare all that it writes.

    The arguments are left as they were, and only the written ones are copied. Without `backend`, the
    dispatcher chooses. Raises `BackendError` if the backend does not take the call.
    """
    trial = Trial(op, args, kwargs or {})
    backend, implementation = trial.choose(backend)
    expectations = trial.tolerance.expectations(trial.answer())
    try:
        verdict = judge(expectations, trial.run(trial.launcher(implementation)))
    except StrayWrite as stray:
        verdict = Verdict(float("inf"), str(stray))
    return Agreement(op, backend, verdict.error, verdict.mismatch)


def judge(expectations: Mapping[str, Exact], outputs: Outputs) -> Verdict:
    verdicts = [expectation.judge(name, outputs[name]) for name, expectation in expectations.items()]
    mismatch = next((verdict.mismatch for verdict in verdicts if verdict.mismatch), None)
    return Verdict(max((verdict.error for verdict in verdicts), default=0.0), mismatch)
