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
from dispatch.testing import Size, cases_of


class Card(NamedTuple):
    target: tuple
    multiprocessors: int
    shared_bytes: int


CARDS = {
    "sm_90": Card(("cuda", 90, 32), 132, 227 * 1024),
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
    shared_bytes: int


def compiler(card):
    """A process in which Triton compiles, though this one may interpret."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pretend, (CARDS[card],))


def _pretend(card):
    os.environ.pop("TRITON_INTERPRET", None)
    from dispatch_backends.common import launch

    launch.multiprocessors = lambda device: card.multiprocessors


def launches(backend, op, arguments):
    """The launcher and the tensors of each kernel that a call would launch, or its warm-up compile."""
    from dispatch_backends.common.launch import visit_launches

    declared, found = _registry.find_op(op), []
    _, args, kwargs = declared.check(**arguments)
    out = {"out": declared.allocate(*args, **kwargs)} if declared.result_tensors else {}
    for implementation in _registry.find_backend(backend).implementations(op):
        implementation = implementation.imported()
        if not (implementation.declines and implementation.declines(*args, **kwargs)):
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
        for launcher, tensors in launches(backend, op, case.arguments(torch.device("meta"))[0]):
            compiled = build(launcher, tensors, card)
            if compiled.hash not in kernels:
                usage = _nvidia_usage(compiled) if "cubin" in compiled.asm else _amd_usage(compiled)
                about = compiled.name, case.name, f"{launcher.settings} {launcher.options}"
                kernels[compiled.hash] = Kernel(*about, *usage, compiled.metadata.shared)
    return list(kernels.values())


def require_fit(kernels, card):
    assert kernels, "no production case launches a kernel"
    unfit = [k for k in kernels if k.spilled_bytes or k.shared_bytes > CARDS[card].shared_bytes]
    assert not unfit, "\n".join(
        [f"these spill, or need too much shared memory, on {card}:", *map(str, unfit)]
    )


def _nvidia_usage(compiled):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())


def _amd_usage(compiled):
    fields = "vgpr_count", "private_segment_fixed_size"
    return (int(re.search(rf"\.{field}:\s+(\d+)", compiled.asm["amdgcn"])[1]) for field in fields)
