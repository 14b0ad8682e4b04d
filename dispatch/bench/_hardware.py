"""What a device can do at best."""

from dataclasses import dataclass
from functools import partial

import torch

from .._device import describe
from ._timing import Launch, device_microseconds
from ._workload import Call, K, M

_CPU_CACHE_BYTES = 32 * M
"""Assumed: torch does not tell the size of a CPU's last cache."""
_FIRST_WITH_FP8 = 8, 9


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_second: float
    """The memory's peak on an NVIDIA GPU, and the rate of a large copy elsewhere."""
    flops_per_second: float
    """Of a large matrix product: in FP8 on a GPU that has it, in bf16 on another, in fp32 on a CPU."""
    empty_kernel_us: float
    cache_bytes: int

    def memory_us(self, call: Call) -> float:
        return call.bytes / self.bytes_per_second * 1e6

    def compute_us(self, call: Call) -> float:
        return call.flops / self.flops_per_second * 1e6

    def floor_us(self, call: Call) -> float:
        return max(self.memory_us(call), self.compute_us(call), self.empty_kernel_us)

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.bytes_per_second / 1e9:.0f} GB/s, "
            f"{self.flops_per_second / 1e12:.4g} TFLOP/s, empty kernel {self.empty_kernel_us:.1f} µs"
        )


def measure_hardware(device: torch.device) -> Hardware:
    """A GPU must be the current one."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if card and describe(device).vendor == "nvidia":
        bandwidth = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
    else:
        source, target = torch.ones(2, (K if card else 128) * M, dtype=torch.uint8, device=device)
        bandwidth = 2 * source.nbytes / _seconds(partial(target.copy_, source), device)
    side = K if device.type == "cpu" else 8 * K
    return Hardware(
        name=str(describe(device)),
        bytes_per_second=bandwidth,
        flops_per_second=2 * side**3 / _seconds(_matrix_product(side, device), device),
        empty_kernel_us=device_microseconds([torch.empty((), device=device).zero_] * 32, device),
        cache_bytes=card.L2_cache_size if card else _CPU_CACHE_BYTES,
    )


def _seconds(launch: Launch, device: torch.device) -> float:
    return device_microseconds([launch] * 2, device) / 1e6


def _matrix_product(side: int, device: torch.device) -> Launch:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    if device.type != "cuda" or not _has_fp8(device):
        return partial(torch.mm, matrix, matrix.T)
    matrix, scale = matrix.to(describe(device).fp8), torch.ones((), device=device)
    return partial(torch._scaled_mm, matrix, matrix.T, scale, scale, out_dtype=dtype, use_fast_accum=True)


def _has_fp8(device: torch.device) -> bool:
    if describe(device).vendor == "amd":
        return describe(device).arch in ("gfx942", "gfx950")
    return torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8
