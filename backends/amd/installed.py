"""Finds FlyDSL and AITER without importing them. Each function returns why a device cannot use one, or None."""

from importlib import metadata, util
from pathlib import Path

from dispatch import Device


def flydsl_missing(device: Device) -> str | None:
    return None if util.find_spec("flydsl") else "FlyDSL is not installed (it is the `amd` extra)"


def aiter_missing(device: Device) -> str | None:
    """PyPI's `aiter` is an unrelated library with the same import name."""
    if device.arch != "gfx950":
        return "AITER's block indexer kernels need gfx950"
    spec = util.find_spec("aiter")
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    installed = next(iter(metadata.distributions(name="amd-aiter")), None)
    if not installed or not any((folder / "jit" / "core.py").exists() for folder in folders):
        return "AITER (amd-aiter) is not installed"
    if not any((folder / "ops" / "msa_attention.py").exists() for folder in folders):
        return f"AITER {installed.version} has no block indexer kernels"
    return None
