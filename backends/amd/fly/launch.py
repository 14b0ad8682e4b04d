"""Compiles and launches FlyDSL kernels.

A kernel takes a `View` of each tensor, or None, then int32 scalars, and last the architecture. It is compiled
for the device and the dtypes, and never for a size or a stride. A function that branches or loops on the
device needs `@flyc.jit`.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from ...common import hip
from ..card import card
from .memory import View, load

_ELEMENTS = {
    torch.uint8: fx.Uint8,
    torch.float8_e4m3fn: fx.Uint8,
    torch.int32: fx.Int32,
    torch.int64: fx.Int64,
    torch.float32: fx.Float32,
}
_GRID_AXES = 3
_compiling = threading.Lock()
_warming_up: ContextVar[bool] = ContextVar("warming_up", default=False)

warming_up = _warming_up.get

Tensors = Sequence[Any]
"""Any but the first may be None."""


class Launcher:
    def __init__(self, kernel: Callable[..., None], threads: int) -> None:
        self.kernel, self.threads = kernel, threads
        self._compiled: dict[tuple[Any, ...], Callable[[int, int], None]] = {}

    def __call__(self, grid: tuple[int, int, int], tensors: Tensors, *scalars: int) -> None:
        """Launch on the current stream of the first tensor's device. An empty grid launches nothing."""
        device = tensors[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(grid, tensors, *scalars)
        variant = (device, *[tensor if tensor is None else tensor.dtype for tensor in tensors])
        if (compiled := self._compiled.get(variant)) is None:
            compiled = self._compiled[variant] = self._compile(tensors, len(scalars))
        if 0 in grid or warming_up():
            return
        hip.require_grid(grid[0], self.threads)
        # One array crosses into the compiled host code: FlyDSL converts separate arguments one by one.
        words = array("q", (*grid, *scalars))
        for tensor in tensors:
            if tensor is not None:
                words.extend((tensor.data_ptr(), *tensor.stride()))
        compiled(words.buffer_info()[0], torch._C._cuda_getCurrentRawStream(device))

    def _compile(self, tensors: Tensors, scalars: int) -> Callable[[int, int], None]:
        """The functions are made anew, because FlyDSL loads each onto the first device that runs it."""
        _load_hip_runtime()
        arch = card(tensors[0].get_device()).arch
        kinds = [None if tensor is None else (_ELEMENTS[tensor.dtype], tensor.ndim) for tensor in tensors]
        length = _GRID_AXES + scalars + sum(1 + rank for _, rank in filter(None, kinds))
        body, threads = self.kernel, self.threads

        @flyc.kernel(name=body.__name__.lstrip("_"))
        def kernel(sizes, places) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001 - FlyDSL refuses them
            body(*_views(kinds, iter(places)), *sizes, arch)

        @flyc.jit
        def host(address: fx.Int64, stream: fx.Stream) -> None:
            if address != 0:
                words = _words(address, length)
                sizes = [fx.Int32(word) for word in words[_GRID_AXES : _GRID_AXES + scalars]]
                kernel(sizes, words[_GRID_AXES + scalars :]).launch(
                    grid=words[:_GRID_AXES], block=(threads, 1, 1), stream=stream
                )

        # FlyDSL takes its target only from the environment, and by itself assumes the first card, or gfx942.
        # Its disk cache is off, because older releases would leave the dtypes out of the key.
        with _compiling, _environment(ARCH=arch, FLYDSL_GPU_ARCH=arch, FLYDSL_RUNTIME_ENABLE_CACHE="0"):
            return flyc.compile(host, 0, fx.Stream(None))  # It also calls `host`, which loads the kernel.


def warm_up(call: Callable[[], object]) -> None:
    """Compile and load what host code would launch."""
    token = _warming_up.set(True)
    try:
        call()
    finally:
        _warming_up.reset(token)


def _load_hip_runtime() -> None:
    """This raises if FlyDSL was built for another ROCm. Left to FlyDSL, that would abort the process."""
    for library in Path(flydsl.__file__).parent.glob("_mlir/_mlir_libs/libfly_jit_runtime.so"):
        ctypes.CDLL(str(library))


def _words(address: fx.Int64, count: int) -> list[fx.Int64]:
    words = View(address, [fx.Int64(8)], fx.Int64)
    return [load(words, fx.Int32(place)) for place in range(count)]


def _views(kinds: Sequence[tuple[Any, int] | None], words: Iterator[fx.Int64]) -> list[View | None]:
    def view(dtype: Any, rank: int) -> View:
        return View(next(words), [stride * (dtype.width // 8) for stride in islice(words, rank)], dtype)

    return [kind and view(*kind) for kind in kinds]


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
