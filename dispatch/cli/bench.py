"""Time every backend against the hardware floor. The exit status is 1 if an answer is wrong."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import _registry
from .._device import find_device
from ._json import STDOUT, add_json_option, write_json

if TYPE_CHECKING:
    from ..bench import Report, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, which in {
        "backend": "this backend",
        "op": "this op",
        "workload": "the workloads whose names have all these words, such as 'nvfp4 context=128K'",
    }.items():
        parser.add_argument(f"--{name}", action="append", default=[], help=f"only {which}; may be repeated")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    parser.add_argument(
        "--size",
        choices=["small", "production", "breadth"],
        help="the set of workloads (default: small on a CPU, production elsewhere)",
    )
    parser.add_argument("--list", action="store_true", help="print the workloads' names, and run nothing")
    parser.add_argument(
        "--check-only",
        action="store_true",
        help="check the answers, which compiles the kernels; time nothing",
    )
    add_json_option(parser, "every result")
    parser.add_argument("--plot", metavar="FILE", help="draw the results, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(*(workload.name for workload in _workloads(arguments)), sep="\n")
        return 0
    report = measure(arguments)
    publish(arguments, report, str(report), report.as_json())
    return 0 if report.ok else 1


def measure(arguments: argparse.Namespace) -> "Report":
    from .. import bench, testing  # Late, so that the other commands do not load them.

    _check_outputs(arguments)
    device, workloads = find_device(arguments.device), _workloads(arguments)
    targets, refusals = testing.targets(arguments.backend, arguments.op, [str(device)])
    takers = {w.name: [target.backend for target in targets if target.op == w.op] for w in workloads}
    workloads = [workload for workload in workloads if takers[workload.name]]
    if not workloads:
        raise ValueError("; ".join([f"no backend can run these workloads on {device}", *refusals]))
    for refusal in refusals:
        _progress(f"skipped {refusal}")
    with torch.accelerator.device_index(device.index):
        report = bench.Report(bench.measure_hardware(device))
        for place, workload in enumerate(workloads, 1):
            backends = takers[workload.name]
            for result in bench.measure(
                workload, backends, device, report.hardware, not arguments.check_only
            ):
                report.results.append(result)
                outcome = (
                    f"{result.device_us:.1f} µs" if result.device_us else f"{result.status} {result.message}"
                )
                _progress(f"[{place}/{len(workloads)}] {workload.name}: {result.backend} {outcome}".rstrip())
    return report


def publish(arguments: argparse.Namespace, report: "Report", text: str, json: object) -> None:
    print(text, file=sys.stderr if arguments.json == STDOUT else sys.stdout)
    if arguments.json:
        write_json(arguments.json, json)
    if arguments.plot:
        report.plot(arguments.plot)


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the run, so that its results are not lost."""
    for file in filter(None, (arguments.json, arguments.plot)):
        if not Path(file).parent.is_dir() or Path(file).is_dir():
            raise ValueError(f"cannot write {file}: it must be a file in a folder that exists")
    if arguments.plot and Path(arguments.plot).suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {arguments.plot}, but must end in .png, .svg or .pdf")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: install it, or this project with its [plot] extra")


def _workloads(arguments: argparse.Namespace) -> list["Workload"]:
    from ..bench import SIZES

    size = arguments.size or ("small" if find_device(arguments.device).type == "cpu" else "production")
    ops = [_registry.find_op(op).name for op in arguments.op] or list(_registry.OPS)
    phrases = [set(phrase.split()) for phrase in arguments.workload] or [set()]
    found = [
        workload
        for workload in SIZES[size]
        if workload.op in ops and any(words.issubset(workload.name.split()) for words in phrases)
    ]
    if not found:
        raise ValueError(f"no {size} workload matches; --list prints their names")
    return found


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
