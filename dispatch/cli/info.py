"""Show the devices, the backends, the plugins that failed, and which backend runs each op."""

import argparse
import importlib.metadata
import re
import warnings

import torch

from .. import _registry
from .._device import Device, describe, describe_gpu, find_devices
from .._errors import DispatchWarning
from .._selection import Route, backend_of_process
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
    names = [backend.name for backend in _registry.backends()]
    rows, notes = [], dict[str, None]()
    for op in _registry.OPS:
        first = backend_of_process() or next(
            (c.backend for c in Route(op, device, None).candidates if c.implementation), None
        )
        row = [op]
        for name in names:
            candidates = Route(op, device, name).candidates
            takers = [c.implementation for c in candidates if c.implementation]
            mark = "chosen" if name == first else "yes"
            row.append("no" if not takers else f"{mark} (some calls)" if takers[-1].declines else mark)
            if op in _registry.find_backend(name).ops:
                notes |= {f"{name}: {c.refusal}": None for c in candidates if c.refusal}
        rows.append(row)
    return "\n".join([format_table(["op", *names], rows), *notes])
