"""What a backend is told about the device that a call's tensors are on."""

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
    if not torch.version.hip:
        return Device("cuda", device.index, "nvidia", f"sm_{card.major}{card.minor}", name=card.name)
    arch = card.gcnArchName.partition(":")[0]
    fp8 = torch.float8_e4m3fnuz if arch.startswith("gfx94") else torch.float8_e4m3fn
    return Device("cuda", device.index, "amd", arch, fp8, card.name)
