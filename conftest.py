import os
import pkgutil

import torch

pytest_plugins = ["dispatch.testing.pytest_plugin"]

SIMULATORS = {
    "nvidia-interpreted": "tests.kernels.interpreter",
    "amd-gfx942": "tests.amd.simulated:GFX942",
    "amd-gfx950": "tests.amd.simulated:GFX950",
}
"""By backend name, the objects whose `backend()` runs GPU kernels on the CPU."""


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # The workers fill the cores already.


def pytest_dispatch_simulators(config):
    if torch.cuda.is_available():  # Triton cannot both interpret and compile in one process.
        return []
    names = [name for name in SIMULATORS if name in (config.getoption("backend") or SIMULATORS)]
    return [pkgutil.resolve_name(SIMULATORS[name]).backend() for name in names]
