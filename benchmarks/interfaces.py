"""Times each op through every interface, on its smallest and its largest breadth workload.

    python benchmarks/interfaces.py [OP ...]

A cell is the device's time, then the host's, in µs. A row of "new sizes" has the host's time for calls whose
token count and length the process has never seen.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch

from dispatch._device import find_device
from dispatch._table import format_table, number
from dispatch.bench import INTERFACES, SIZES, Call, Workload
from dispatch.bench._timing import device_microseconds, host_microseconds

COUNTS, LENGTHS = ("tokens", "requests", "rows"), ("context", "keys", "regions")
NEW_SIZES = range(20, 50)
TURNS = 32
"""In one CUDA graph of the smallest workload, so that the launch of the graph itself hardly counts."""
FOR_ANY_SIZE = "dispatch.op", "dispatch.ops", "dynamic"


def grown(workload: Workload, count: int) -> Workload:
    sizes = dict.fromkeys(COUNTS, count) | dict.fromkeys(LENGTHS, 5000 + 129 * count)
    return Workload(workload.builder, {name: sizes.get(name, old) for name, old in workload.shape.items()})


def volume(workload: Workload) -> int:
    return math.prod(size for size in workload.shape.values() if isinstance(size, int))


def warmed(op: str, call: Call, names: Iterable[str]) -> dict[str, Callable[..., object]]:
    functions = {name: INTERFACES[name](op, call.args, call.kwargs) for name in names}
    for function in functions.values():
        function(*call.args, **call.kwargs)
    return functions


def same_sizes(workload: Workload, device: torch.device, turns: int) -> list[str]:
    call, cells = workload.build(device), []
    for function in warmed(workload.op, call, INTERFACES).values():
        launch = partial(function, *call.args, **call.kwargs)
        times = device_microseconds([launch] * turns, device), host_microseconds(launch, device)
        cells.append(" / ".join(map(number, times)))
    return [workload.name, *cells]


def new_sizes(workload: Workload, device: torch.device) -> list[str]:
    functions = warmed(workload.op, grown(workload, 19).build(device), FOR_ANY_SIZE)
    cells = dict.fromkeys(INTERFACES, "")
    for turn, (name, function) in enumerate(functions.items()):
        spans = []
        for call in [grown(workload, count).build(device) for count in NEW_SIZES[turn :: len(functions)]]:
            start = time.perf_counter()
            function(*call.args, **call.kwargs)
            spans.append(time.perf_counter() - start)
        cells[name] = number(statistics.median(spans) * 1e6)
    return [f"{workload.op} new sizes", *cells.values()]


def rows_of(op: str, device: torch.device) -> list[list[str]]:
    workloads = [workload for workload in SIZES["breadth"] if workload.op == op]
    smallest, largest = workloads[0], max(workloads, key=volume)
    return [same_sizes(smallest, device, TURNS), same_sizes(largest, device, 2), new_sizes(smallest, device)]


def main() -> None:
    device, ops = find_device(None), sys.argv[1:] or dict.fromkeys(w.op for w in SIZES["breadth"])
    print(format_table(("workload", *INTERFACES), [row for op in ops for row in rows_of(op, device)]))


if __name__ == "__main__":
    main()
