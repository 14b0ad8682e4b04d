"""The common Triton kernels on AMD's architectures: they compile, fit, and run right in the simulator.

Compiling is slow, so this is a sample. `--size production` compiles every variant of the production cases,
and `pytest tests/test_parity.py --backend amd-gfx942` simulates all the small cases.
"""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from dispatch_backends.amd import ARCHITECTURES
from dispatch_backends.common import triton_implementations

import dispatch
from dispatch.testing import Size, cases_of, check_case
from tests.amd import isa
from tests.amd.simulated import CARDS
from tests.kernels import offline

pytest.importorskip("triton")

OPS = triton_implementations()
WIDE_LOAD, FP8_PRODUCT = "(global|buffer)_load_(lds_)?dwordx4", "v_mfma_.*(fp8_fp8|f8f6f4)"
EXPECTED = {
    "index_score_decode": (WIDE_LOAD, FP8_PRODUCT, "v_mfma_.*bf16"),
    "index_score_prefill": (WIDE_LOAD, FP8_PRODUCT, "v_mfma_.*bf16"),
    "index_score_push_cp": (WIDE_LOAD, FP8_PRODUCT),
    "summary_scores_decode": (WIDE_LOAD, "v_mfma"),
    "summary_select_prefill": (WIDE_LOAD, "v_mfma"),
    "paged_mqa_logits": (WIDE_LOAD, "v_mfma"),
    "ple_gate": (WIDE_LOAD,),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def on_card(arch):
    """Calls a function with the card, in a process where Triton compiles."""
    with offline.compiler(arch) as process:
        yield lambda function, *args: process.submit(_with_card, arch, function, *args).result()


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


def _first_small_case(op):
    return next(case for case in cases_of(op) if case.size is Size.SMALL)


def _listings(card, op, every_variant):
    """The shared memory and the assembly of each kernel, once for each set of dtypes or for every variant."""
    cases = [_first_small_case(op)]
    cases += [case for case in cases_of(op) if case.size is Size.PRODUCTION or "-cache-" in case.name]
    found = {}
    backend = dispatch.Backend("triton-only", -1, OPS)
    with dispatch.registered(backend), mock.patch.object(torch.version, "hip", "offline"):
        for case in cases:
            arguments, _ = case.arguments(torch.device("meta"))
            for launcher, tensors in offline.launches(backend.name, op, arguments):
                dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
                key = launcher if every_variant else launcher.kernel, *dtypes
                if key not in found:
                    built = offline.build(launcher, tensors, card.arch)
                    found[key] = f"{built.name} in {case.name}", built.metadata.shared, built.asm["amdgcn"]
    return list(found.values())


@pytest.mark.parametrize("op", OPS)
def test_kernels_compile_and_fit(on_card, arch, op, pytestconfig):
    kernels = on_card(_listings, op, pytestconfig.getoption("size") == "production")
    for name, shared, assembly in kernels:
        code = isa.Listing(assembly)
        assert code.field("private_segment_fixed_size") == 0, f"{name} spills"
        assert shared <= offline.CARDS[arch].shared_bytes, name
        assert code.count("(global|buffer)_store"), name
    everything = isa.Listing("\n".join(assembly for *_, assembly in kernels))
    for instruction in EXPECTED.get(op, ()):
        assert everything.count(instruction), instruction


def _simulate(card, op):
    backend = card.backend()
    with dispatch.registered(dataclasses.replace(backend, ops={op: backend.ops[op][-1]})):
        check_case(_first_small_case(op), backend.name)


@pytest.mark.parametrize("op", OPS)
def test_kernels_pass_a_case_in_the_simulator(on_card, op):
    on_card(_simulate, op)


def _select_among(card, rows):
    scores, current = torch.zeros(()).expand(rows, 1), torch.zeros((), dtype=torch.int64).expand(rows)
    with dispatch.registered(card.backend()) as backend, dispatch.use(backend.name):
        dispatch.op("topk_regions", scores, current, 1)


def test_a_batch_past_the_grid_of_hip_is_refused(on_card):
    with pytest.raises(ValueError, match=f"needs {2**24} programs, but must need at most {2**24 - 1}"):
        on_card(_select_among, 2**24)
