"""What a backend is told about the device that a call's tensors are on."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Device:
    type: str
    """torch's device type. It is "cuda" on ROCm too."""
    index: int | None = None
    vendor: str | None = None
    """"nvidia" or "amd" for a "cuda" device."""
    arch: str | None = None
    """Such as "sm_90" or "gfx950"."""
    fp8: torch.dtype = torch.float8_e4m3fn
    """The FP8 flavour of the matrix units. The ops' arguments are always `float8_e4m3fn`."""
    name: str | None = None

    def __str__(self) -> str:
        place = self.type if self.index is None else f"{self.type}:{self.index}"
        details = ", ".join(filter(None, (self.name, self.arch)))
        return f"{place} ({details})" if details else place


@cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.index)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return describe_gpu(arch, device.index, card.name)


def describe_gpu(arch: str, index: int | None = None, name: str | None = None) -> Device:
    """From its architecture alone, so the GPU need not be in this machine."""
    fp8 = torch.float8_e4m3fnuz if arch.startswith("gfx94") else torch.float8_e4m3fn
    return Device("cuda", index, "amd" if arch.startswith("gfx") else "nvidia", arch, fp8, name)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def local_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(accelerator.type, i) for i in range(count) if accelerator)]


def find_devices(names: Collection[str]) -> list[torch.device]:
    """This machine's devices with these names or types, or all of them if there are no names."""
    local = local_devices()
    for name in names:
        if not any(name in (device.type, str(device)) for device in local):
            raise ValueError(f"there is no device {name!r} here, only {', '.join(map(str, local))}")
    return [device for device in local if not names or device.type in names or str(device) in names]


def find_device(name: str | None) -> torch.device:
    """Without a name, the first GPU, or else the CPU."""
    devices = find_devices([name] if name else [])
    return next((device for device in devices if device.type != "cpu"), devices[0])
