"""Checks each backend's answer to a workload, and then times it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import torch

from .. import _calls
from .._backend import Implementation
from .._errors import BackendError, describe_error
from .._registry import find_op
from .._selection import use
from ..testing import Target
from ..testing._compare import judge
from ..testing._trial import Trial
from ._hardware import Hardware
from ._memory import extra_bytes
from ._staged import Staged
from ._timing import Launch, device_microseconds, host_microseconds
from ._workload import Call, Workload

_CACHE_TURNOVER = 8
"""The argument sets of a round are this many times the size of the last cache, within the limits below."""
_LEAST_SETS, _MOST_SETS = 4, 32
_HEAVY_FLOPS, _HEAVY_SETS = 1e11, 2
"""A call this heavy hides its memory traffic, and a long burst of them would throttle the clock."""
_HEAVY_BYTES = 2e9
"""More sets of this size might not fit the device."""


@dataclass(frozen=True)
class Result:
    workload: str
    op: str
    backend: str
    bytes: float
    flops: float
    floor_us: float
    bound: Literal["memory", "compute"]
    status: Literal["timed", "checked", "failed", "skipped"] = "checked"
    message: str = ""
    implementation: str | None = None
    device_us: float | None = None
    host_us: float | None = None
    """None on a CPU, where it is `device_us`."""
    extra_bytes: int | None = None


def measure(
    workload: Workload, backends: Sequence[str], device: torch.device, hardware: Hardware, timed: bool = True
) -> Iterator[Result]:
    """One result for each backend. A wrong answer is not timed. Seeds torch's generators."""
    torch.manual_seed(0)
    contest = _Contest(workload, device, hardware)
    for backend in backends:
        result = contest.blank_result(backend)
        try:
            result = contest.check(result)
            if timed and result.status == "checked":
                result = contest.time(result)
        except Exception as error:
            result = replace(result, status="failed", message=describe_error(error))
        yield result


class _Contest:
    """What the backends share: the arguments, and the reference's answer to them."""

    def __init__(self, workload: Workload, device: torch.device, hardware: Hardware) -> None:
        self.workload, self.device, self.hardware = workload, device, hardware
        self.first = workload.build(device)
        self.trial = Trial(workload.op, self.first.args, self.first.kwargs)
        self.expectations = self.trial.tolerance.expectations(self.trial.answer())

    def blank_result(self, backend: str) -> Result:
        call, hardware = self.first, self.hardware
        return Result(
            self.workload.name,
            self.workload.op,
            backend,
            call.bytes,
            call.flops,
            hardware.floor_us(call),
            "compute" if hardware.compute_us(call) > hardware.memory_us(call) else "memory",
        )

    def check(self, result: Result) -> Result:
        try:
            _, implementation = self.trial.choose(result.backend)
        except BackendError as refusal:
            candidates = Target(result.backend, self.device, result.op).candidates()
            broken = any(candidate.broken for candidate in candidates)
            return replace(result, status="failed" if broken else "skipped", message=str(refusal))
        mismatch = judge(self.expectations, self.trial.run(self.trial.launcher(implementation))).mismatch
        result = replace(result, implementation=implementation.name)
        return replace(result, status="failed", message=mismatch) if mismatch else result

    def time(self, result: Result) -> Result:
        _, implementation = self.trial.choose(result.backend)
        launches = [self._launch(implementation, call) for call in self._rotation]
        with use(result.backend), self.trial.undone():
            return replace(
                result,
                status="timed",
                device_us=device_microseconds(launches, self.device),
                host_us=None if self.device.type == "cpu" else host_microseconds(launches[0], self.device),
                extra_bytes=extra_bytes(launches[0], self.device),
            )

    @cached_property
    def _rotation(self) -> list[Call]:
        """Enough sets of arguments that each has left the cache when its turn comes again."""
        wanted = int(_CACHE_TURNOVER * self.hardware.cache_bytes / max(self.first.bytes, 1))
        heavy = self.first.flops > _HEAVY_FLOPS or self.first.bytes > _HEAVY_BYTES
        count = _HEAVY_SETS if heavy else min(max(wanted, _LEAST_SETS), _MOST_SETS)
        return [self.first, *(self.workload.build(self.device) for _ in range(count - 1))]

    def _launch(self, implementation: Implementation, call: Call) -> Launch:
        if isinstance(implementation.run, Staged):
            _, args, kwargs = find_op(self.workload.op).check(*call.args, **call.kwargs)
            return implementation.run.prepare(*args, **kwargs).launch
        return partial(_calls.op, self.workload.op, *call.args, **call.kwargs)
