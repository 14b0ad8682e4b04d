"""Show the devices, the backends, the plugins that failed, and which backend runs each op."""

import argparse
import importlib.metadata
import re
import warnings
from collections.abc import Iterator

import torch

from .. import _registry
from .._device import Device, describe, describe_gpu, find_devices
from .._errors import DispatchWarning
from .._selection import Candidate, Route, backend_of_process
from .._table import format_table

_ARCHITECTURE = re.compile(r"sm_\d+|gfx[0-9a-f]+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        action="append",
        default=[],
        help="only this device, such as cuda:0, or a GPU architecture that need not be here, such as sm_90, "
        "gfx942 or gfx950; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    devices = _devices(arguments.device)
    with warnings.catch_warnings(action="ignore", category=DispatchWarning):  # They are listed below.
        faults = _registry.plugins().faults
    print(
        f"kernel-dispatch {importlib.metadata.version(_registry.DISTRIBUTION)}, torch {torch.__version__}\n"
    )
    backends = [[b.name, str(b.priority), str(len(b.ops))] for b in _registry.backends()]
    print(format_table(["backend", "priority", "ops"], backends))
    for source, fault in faults.items():
        print(f"plugin {source}: {fault}")
    if named := backend_of_process():
        print(f"DISPATCH_BACKEND={named}: every call goes to this backend, or fails")
    for device in devices:
        print(f"\n{device}\n{_op_table(device)}")
    return 0


def _devices(names: list[str]) -> list[Device]:
    architectures = [name for name in names if _ARCHITECTURE.fullmatch(name)]
    others = [name for name in names if name not in architectures]
    local = find_devices(others) if others or not names else []
    return [*map(describe, local), *map(describe_gpu, architectures)]


def _op_table(device: Device) -> str:
    backends = _registry.backends()
    rows, notes = [], list[str]()
    for op in _registry.OPS:
        chosen = backend_of_process() or next(
            (c.backend for c in Route(op, device, None).candidates if c.implementation), None
        )
        rows.append([op])
        for backend in backends:
            candidates = Route(op, device, backend.name).candidates if op in backend.ops else []
            rows[-1].append(_mark(candidates, backend.name == chosen))
            notes += _notes(op, candidates)
    table = format_table(["op", *(backend.name for backend in backends)], rows)
    return "\n".join([table, *dict.fromkeys(sorted(notes, key=lambda note: note.partition(":")[0]))])


def _mark(candidates: list[Candidate], chosen: bool) -> str:
    takers = [candidate.implementation for candidate in candidates if candidate.implementation]
    if not takers:
        return "no"
    return ("chosen" if chosen else "yes") + " (some calls)" * all(taker.declines for taker in takers)


def _notes(op: str, candidates: list[Candidate]) -> Iterator[str]:
    """About one backend: what it cannot use here, and the order of what it can."""
    for candidate in candidates:
        if candidate.refusal:
            yield f"{candidate.backend}: {candidate.refusal}"
        if candidate.check:
            yield f"{candidate.backend}: untried on this architecture, so it checks itself on first use"
    takers = [candidate.implementation.name for candidate in candidates if candidate.implementation]
    if len(takers) > 1:
        yield f"{candidates[0].backend}, {op}: {', then '.join(takers)}"
