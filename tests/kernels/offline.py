"""Compiles a backend's Triton kernels for a card that need not be here, and reads what they use."""

import dataclasses
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from dispatch import _registry
from dispatch._device import describe_gpu
from dispatch._selection import Route
from dispatch.testing import Size, cases_of


class Card(NamedTuple):
    target: tuple
    multiprocessors: int
    shared_bytes: int


CARDS = {
    "sm_90": Card(("cuda", 90, 32), 132, 227 * 1024),
    "sm_89": Card(("cuda", 89, 32), 128, 99 * 1024),
    "sm_100": Card(("cuda", 100, 32), 148, 227 * 1024),
    "sm_120": Card(("cuda", 120, 32), 170, 99 * 1024),
    "gfx942": Card(("hip", "gfx942", 64), 304, 64 * 1024),
    "gfx950": Card(("hip", "gfx950", 64), 256, 160 * 1024),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    case: str
    """The first case that launches it."""
    settings: str
    registers: int
    spilled_bytes: int
    serialised: bool
    shared_bytes: int


def compiler(card):
    """A process in which Triton compiles, though this one may interpret."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pretend, (CARDS[card],))


def _pretend(card):
    os.environ.pop("TRITON_INTERPRET", None)
    from dispatch_backends.common import launch

    launch.multiprocessors = lambda device: card.multiprocessors


def launches(backend, op, arguments, card="sm_90"):
    """The launcher and the tensors of each kernel that a call would launch, or its warm-up compile."""
    from dispatch_backends.common.launch import visit_launches

    declared, found = _registry.find_op(op), []
    _, args, kwargs = declared.check(**arguments)
    out = {"out": declared.allocate(*args, **kwargs)} if declared.result_tensors else {}
    for _, implementation, *_ in Route(op, describe_gpu(card), backend).candidates:
        if implementation and not (implementation.declines and implementation.declines(*args, **kwargs)):
            call = functools.partial(implementation.run, *args, **kwargs, **out)
            visit_launches(call, lambda *launch: found.append(launch))
    return found


def build(launcher, tensors, card):
    from triton.backends.compiler import GPUTarget

    return launcher.compile(tensors, GPUTarget(*CARDS[card].target))


def production_kernels(backend, op, card):
    """Every kernel that the op's production cases launch. Submit it to `compiler(card)`."""
    kernels = {}
    for case in [case for case in cases_of(op) if case.size is Size.PRODUCTION]:
        for launcher, tensors in launches(backend, op, case.arguments(torch.device("meta"))[0], card):
            compiled = build(launcher, tensors, card)
            if compiled.hash not in kernels:
                about = compiled.name, case.name, f"{launcher.settings} {launcher.options}"
                kernels[compiled.hash] = Kernel(*about, *_usage(compiled), compiled.metadata.shared)
    return list(kernels.values())


def require_fit(kernels, card):
    assert kernels, "no production case launches a kernel"
    unfit = [
        k for k in kernels if k.spilled_bytes or k.serialised or k.shared_bytes > CARDS[card].shared_bytes
    ]
    assert not unfit, "\n".join(
        [
            f"these spill, serialise their products, or need too much shared memory, on {card}:",
            *map(str, unfit),
        ]
    )


def _usage(compiled):
    """Registers, spilled bytes, and whether each warpgroup product waits for the one before it."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        report = subprocess.check_output(dump, text=True)
    products = re.findall(r"GMMA\.[^;]*", report)
    serialised = bool(products) and all("gsb0" in product for product in products)
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()), serialised
