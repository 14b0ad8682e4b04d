"""The one case that an implementation must pass before its first call on an untried architecture."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backend import Implementation
from ..arguments import INT32, INT64
from ._case import Size, cases_of
from ._compare import judge
from ._trial import Trial


def mismatch_on_a_case_like(
    call: Mapping[str, Any], op: str, implementation: Implementation, device: torch.device
) -> str | None:
    """Runs on scratch tensors. None if the case passes, or if the op has no cases."""
    with torch.device("cpu"):  # Cases are drawn there, whatever default the caller has set.
        if not (found := _trial_like(call, op, implementation, device)):
            return "it takes none of the small parity cases" if cases_of(op) else None
        name, trial = found
        expectations = trial.tolerance.expectations(trial.answer())
        mismatch = judge(expectations, trial.run(trial.launcher(implementation))).mismatch
    return mismatch and f"case {name}: {mismatch}"


def _trial_like(
    call: Mapping[str, Any], op: str, implementation: Implementation, device: torch.device
) -> tuple[str, Trial] | None:
    """The first small case that the implementation takes, in the call's formats if there is one.

    It is laid out as the op's first case is: other layouts may span gigabytes.
    """
    declines: Any = implementation.declines
    cases, first = cases_of(op), None
    for case in cases:
        if case.size is Size.SMALL and case.in_range and case.layouts == cases[0].layouts:
            trial = Trial(op, (), *case.arguments(device))
            if not (declines and declines(*trial.args, **trial.kwargs)):
                if _formats(trial.arguments) == _formats(call):
                    return case.name, trial
                first = first or (case.name, trial)
    return first


def _formats(call: Mapping[str, Any]) -> dict[str, torch.dtype]:
    """The dtypes that pick a kernel's arithmetic: all but those of indices."""
    dtypes = {name: value.dtype for name, value in call.items() if isinstance(value, Tensor)}
    return {name: dtype for name, dtype in dtypes.items() if dtype not in (INT32, INT64)}
