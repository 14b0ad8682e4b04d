"""A run's results as a table, as JSON and as a plot."""

import importlib.metadata
from dataclasses import asdict, dataclass, field
from typing import Any

from .._registry import DISTRIBUTION
from .._table import format_table, number
from ._hardware import Hardware
from ._harness import Result
from ._workload import M

_PACKAGES = DISTRIBUTION, "torch", "triton"
_HEADER = "workload", "backend", "µs", "floor µs", "× floor", "rate", "host µs", "extra MiB"


@dataclass
class Report:
    hardware: Hardware
    results: list[Result] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Something ran, and nothing failed."""
        statuses = {result.status for result in self.results} - {"skipped"}
        return bool(statuses) and "failed" not in statuses

    def as_json(self) -> dict[str, Any]:
        installed = (next(iter(importlib.metadata.distributions(name=n)), None) for n in _PACKAGES)
        versions = {package.name: package.version for package in installed if package}
        return {"ok": self.ok, "versions": versions, **asdict(self)}

    def __str__(self) -> str:
        rows = [_cells(result, result.device_us) for result in self.results if result.device_us]
        table = [format_table(_HEADER, rows)] if rows else []
        failures = [
            f"FAILED {r.workload} on {r.backend}: {r.message}" for r in self.results if r.status == "failed"
        ]
        return "\n".join([str(self.hardware), *table, *failures])

    def plot(self, file: str) -> None:
        """Each backend's time over the floor, one line a workload. The file's suffix gives the format."""
        from matplotlib.figure import Figure  # Late, because it is an extra.

        names = list(dict.fromkeys(result.workload for result in self.results))
        figure = Figure(figsize=(11, 1.5 + 0.18 * len(names)), layout="constrained")
        axes = figure.subplots()
        for backend in dict.fromkeys(result.backend for result in self.results if result.device_us):
            points = [
                (result.device_us / result.floor_us, names.index(result.workload))
                for result in self.results
                if result.backend == backend and result.device_us
            ]
            axes.plot(*zip(*points, strict=True), "o", markersize=5, label=backend)
        axes.axvline(1, color="black", linewidth=1, label="hardware floor")
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set(xscale="log", xlabel="time / floor (lower is better)", ylim=(len(names), -1))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3)
        figure.suptitle(str(self.hardware), fontsize=10)
        figure.legend(loc="outside lower center", ncols=5)
        figure.savefig(file)


def _cells(result: Result, microseconds: float) -> list[str]:
    if result.bound == "compute":
        rate = f"{result.flops / microseconds / 1e6:.4g} TFLOP/s"
    else:
        rate = f"{result.bytes / microseconds / 1e3:.1f} GB/s"
    extra = None if result.extra_bytes is None else result.extra_bytes / M
    times = microseconds, result.floor_us, microseconds / result.floor_us
    return [result.workload, result.backend, *map(number, times), rate, number(result.host_us), number(extra)]
