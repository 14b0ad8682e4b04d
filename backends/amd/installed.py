"""Finds FlyDSL and AITER without importing them. Each function returns why it cannot be used, or None."""

from importlib import metadata, util
from pathlib import Path

from dispatch import Device


def flydsl_missing(device: Device) -> str | None:
    return None if util.find_spec("flydsl") else "FlyDSL is not installed (it is the `amd` extra)"


def aiter_missing(module: str, device: Device) -> str | None:
    """`module` is a file of AITER's. PyPI's `aiter` is an unrelated library with the same import name."""
    if device.arch != "gfx950":
        return "the AITER kernels that serve these ops need gfx950"
    spec, release = util.find_spec("aiter"), next(iter(metadata.distributions(name="amd-aiter")), None)
    if not (release and spec and spec.origin and Path(spec.origin).with_name("jit").is_dir()):
        return "AITER (amd-aiter) is not installed"
    if not Path(spec.origin).parent.joinpath(module).exists():
        return f"AITER {release.version} has no {module}"
    return None
