"""Compiles and launches Triton kernels, at a fraction of the host cost of `kernel[grid](...)`.

A kernel takes its tensors first, each annotated `View` or `AlignedView`. Scalars follow, annotated
`tl.int32`, `tl.int64` or `tl.float32`, and last its `KernelSettings`. It is compiled for
the settings, the device, the dtypes, the ranks and each `AlignedView`'s alignment, and never for a size.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from . import hip

INTERPRETED = triton.knobs.runtime.interpret
VECTOR_BYTES = 16
LANES = tl.constexpr(32)
"""The threads of an NVIDIA warp. A vector of this length is reduced with no barrier."""
THROUGH_L1, PAST_L1 = tl.constexpr(""), tl.constexpr(".cg")
"""A load before `follow_previous_kernel` may be stale. It goes past L1, so that no later load sees it."""

_POINTER_TYPES = {
    torch.bool: "*u1",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
}
_SCALAR_TYPES = {tl.int32: "i32", tl.int64: "i64", tl.float32: "fp32"}


Tensors = Sequence[Any]
"""A kernel's tensors. Any but the first may be None."""


class View(NamedTuple):
    """A tensor inside a kernel. Its strides are 64-bit, so no offset built from them overflows."""

    ptr: Any
    strides: Any


class AlignedView(View):
    """A `View` whose rows get wide loads and stores, if its address and its strides but the last allow."""


@dataclasses.dataclass(frozen=True)
class KernelSettings:
    """The base of a kernel's compile-time constants."""

    overlap: bool = dataclasses.field(default=False, kw_only=True)
    """Set by the launcher, on cards with programmatic dependent launch."""


Settings = TypeVar("Settings", bound=KernelSettings)


@triton.jit
def follow_previous_kernel(S: tl.constexpr) -> None:
    """Wait for the stream's previous kernel, then let the next one start loading.

    A launch may overlap the previous kernel, so only prefetching may come before this call.
    """
    if S.overlap:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


class Launcher(Generic[Settings]):
    """One kernel with fixed settings. `options` are Triton's, such as `num_warps`."""

    def __init__(self, kernel: Any, settings: Settings, **options: Any) -> None:
        self.kernel, self.settings, self.options = kernel, settings, options
        self.annotations = {p.name: p.annotation for p in inspect.signature(kernel.fn).parameters.values()}
        self._aligned = [kind is AlignedView for kind in self.annotations.values()]
        self._compiled: dict[tuple[Any, ...], CompiledKernel] = {}

    def __call__(self, grid: tuple[int, int, int], tensors: Tensors, *scalars: float) -> None:
        """Launch on the current stream of the first tensor's device. An empty grid launches nothing."""
        if instead := _instead_of_launching.get():
            return instead(self, tensors)
        if 0 in grid:
            return
        if INTERPRETED:
            views = [None if tensor is None else View(tensor, tensor.stride()) for tensor in tensors]
            self.kernel[grid](*views, *scalars, self._constant(overlap=False))
            return
        device = tensors[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(grid, tensors, *scalars)
        compiled, views = self._prepare(device, tensors)
        if torch.version.hip:
            hip.require_grid(grid[0], hip.WAVE_THREADS * compiled.metadata.num_warps)
        stream = torch._C._cuda_getCurrentRawStream(device)
        # The three `None`s are launch metadata and profiler hooks. The last stands for the settings.
        compiled.run(
            *grid,
            stream,
            compiled.function,
            compiled.packed_metadata,
            None,
            None,
            None,
            *views,
            *scalars,
            None,
        )

    def load(self, tensors: Tensors) -> None:
        """Compile the kernel for these tensors, and put it on their device."""
        if not INTERPRETED:
            self._prepare(tensors[0].get_device(), tensors)

    def _prepare(self, device: int, tensors: Tensors) -> tuple[CompiledKernel, list[Any]]:
        views: list[Any] = []
        variant: list[Any] = [device]
        for tensor, aligned in zip(tensors, self._aligned):  # noqa: B905 - `strict` costs time here
            if tensor is None:
                views.append(None)
                variant.append(None)
                continue
            address, strides = view = tensor.data_ptr(), tensor.stride()
            rank = len(strides)
            views.append(view)
            variant.append(tensor.dtype)
            variant.append(rank)
            if aligned:  # `_is_aligned`, written out to skip a call, and mostly the gcd and the item size.
                step = 0 if rank < 2 else strides[0] if rank == 2 else math.gcd(*strides[:-1])
                if address % VECTOR_BYTES or (step % VECTOR_BYTES and step * tensor.itemsize % VECTOR_BYTES):
                    variant.append("unaligned")
        key = tuple(variant)
        compiled = self._compiled.get(key)
        if compiled is None:
            with torch.cuda.device(device):
                compiled = self.compile(tensors, triton.runtime.driver.active.get_current_target())
                compiled._init_handles()
            self._compiled[key] = compiled
        return compiled, views

    def compile(self, tensors: Tensors, target: GPUTarget) -> CompiledKernel:
        """Needs no GPU: the tensors only describe the arguments."""
        names, overlap = list(self.annotations), target.backend == "cuda" and target.arch >= 90
        options = self.options | ({"launch_pdl": True} if overlap else {})
        if target.backend == "hip":
            options = _for_wide_waves(options)
        signature: dict[str, Any] = {n: _SCALAR_TYPES.get(self.annotations[n], "constexpr") for n in names}
        constants: dict[str, object] = {names[-1]: self._constant(overlap)}
        hints: dict[tuple[int, ...], Any] = {}
        for place, (name, tensor) in enumerate(zip(names, tensors, strict=False)):
            if tensor is None:
                constants[name] = None
                continue
            signature[name] = View(_POINTER_TYPES[tensor.dtype], ("i64",) * tensor.ndim)
            if self._aligned[place] and _is_aligned(tensor, tensor.data_ptr(), tensor.stride()):
                hints[place, 0] = [["tt.divisibility", VECTOR_BYTES]]
                step = [["tt.divisibility", VECTOR_BYTES // tensor.itemsize]]
                hints |= {(place, 1, axis): step for axis in range(tensor.ndim - 1)}
        return triton.compile(ASTSource(self.kernel, signature, constants, hints), target, options)

    def _constant(self, overlap: bool) -> Settings:
        """Triton does not treat the fields of a constant as constants by itself."""
        fields = vars(self.settings) | {"overlap": overlap}
        return type(self.settings)(**{name: tl.constexpr(value) for name, value in fields.items()})


Visitor = Callable[[Launcher, Tensors], None]
_instead_of_launching: ContextVar[Visitor | None] = ContextVar("instead_of_launching", default=None)


def visit_launches(call: Callable[[], object], visitor: Visitor) -> None:
    """Run host code, handing each launch to `visitor` and not to the device."""
    token = _instead_of_launching.set(visitor)
    try:
        call()
    finally:
        _instead_of_launching.reset(token)


def only_visiting() -> bool:
    """Whether host code is being run for its launches alone, and so must have no other effect."""
    return _instead_of_launching.get() is not None


def warm_up(call: Callable[[], object]) -> None:
    """Compile and load what host code would launch. It must reach each launcher, whatever the sizes."""
    visit_launches(call, Launcher.load)


@cache
def multiprocessors(device: torch.device) -> int:
    """On a CPU, where kernels are only interpreted, a number that makes their programs loop."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def _for_wide_waves(options: dict[str, Any]) -> dict[str, Any]:
    """Past a wave for each of 4 SIMDs, registers halve. 16 x 16 products waste least on few queries."""
    warps = options.get("num_warps", 4)
    return options | {"num_warps": warps // 2 if warps > 4 else warps, "matrix_instr_nonkdim": 16}


def _is_aligned(tensor: Tensor, address: int, strides: tuple[int, ...]) -> bool:
    return (math.gcd(*strides[:-1]) * tensor.itemsize | address) % VECTOR_BYTES == 0
