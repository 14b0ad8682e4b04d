"""The nvidia backend's kernels compile for Hopper with no register spill. This needs no GPU."""

import pytest

from dispatch._registry import find_backend
from tests.kernels import offline


@pytest.fixture(scope="module")
def compiler():
    with offline.compiler("sm_90") as process:
        yield process


@pytest.mark.parametrize("op", find_backend("nvidia").ops)
def test_production_kernels_fit(compiler, op):
    kernels = compiler.submit(offline.production_kernels, "nvidia", op, "sm_90").result()
    print(*kernels, sep="\n")
    offline.require_fit(kernels, "sm_90")
