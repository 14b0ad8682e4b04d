"""The common Triton kernels on AMD's architectures: they compile, fit, and run right in the simulator.

`pytest --backend amd-gfx942 tests/test_parity.py` runs them on all the small cases, which takes much longer.
"""

import re

import pytest
from dispatch_backends.amd import ARCHITECTURES

from tests.amd.simulated import CARDS
from tests.kernels import offline

pytest.importorskip("triton")


@pytest.fixture(scope="module", params=ARCHITECTURES)
def on_card(request):
    """Calls a function with the card, in a process where Triton compiles."""
    with offline.compiler(request.param) as process:
        yield lambda function, *args: process.submit(_with_card, request.param, function, *args).result()


def _with_card(arch, function, *args):
    return function(next(card for card in CARDS if card.arch == arch), *args)


def _lowering(card, check, *args):
    from tests.amd import lowered_by_triton

    return getattr(lowered_by_triton, check)(card, *args)


@pytest.mark.parametrize("element", ["fp8", "f16", "bf16"])
def test_the_simulator_agrees_with_triton_on_matrix_products(on_card, element):
    assert re.search(f"mfma.*({element}|f8f6f4)", " ".join(on_card(_lowering, "product", element)))


def test_the_simulator_agrees_with_triton_on_moves_between_lanes(on_card):
    assert {"ds.bpermute", "update.dpp.f32", "readlane.f32"} <= on_card(_lowering, "across_lanes")
