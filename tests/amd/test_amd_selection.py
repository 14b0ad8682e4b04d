"""What takes a call on a described AMD card, with and without FlyDSL and AITER."""

import sys
import warnings

import pytest
import torch
from dispatch_backends.amd import ARCHITECTURES

import dispatch
from dispatch import _declaration, _registry
from dispatch._device import describe_gpu
from dispatch._selection import Route
from dispatch.cli import main
from dispatch.testing import cases_of

pytest.importorskip("flydsl")
pytest.importorskip("triton")

CALLS = [
    ("index_score_decode", "nvfp4-cache-fp8-query", ["fly"]),
    ("index_score_decode", "nvfp4-cache-bf16-query", []),
    ("index_score_decode", "fp8-cache-fp8-query", ["adapters"]),
    ("index_score_decode", "bf16-cache-bf16-query", []),
    ("index_score_prefill", "fp8-2-heads", ["adapters"]),
    ("index_score_prefill", "nvfp4-cache-fp8-query", []),
    ("index_select_decode", "nvfp4-cache-fp8-query", ["fly"]),
    ("index_score_push_cp", "4-ranks", ["fly"]),
    ("index_topk_decode", "wide-score", ["fly", "adapters"]),
    ("index_topk_prefill", "wide-score", ["fly", "adapters"]),
    ("index_topk_decode", "k64", ["fly"]),
    ("paged_mqa_logits", "width-128-page-32", ["adapters"]),
    ("paged_mqa_logits", "ragged", []),
]
"""An op, a case, and the packages that can take it ahead of the common Triton kernels, in order."""


@pytest.fixture(params=ARCHITECTURES)
def arch(request, monkeypatch):
    monkeypatch.setattr(_declaration, "describe", lambda _: describe_gpu(request.param, 0))
    return request.param


@pytest.fixture(params=[(), ("fly",), ("adapters",), ("fly", "adapters")], ids="+".join)
def usable(request, arch, install_aiter, monkeypatch):
    if "fly" not in request.param:
        monkeypatch.setitem(sys.modules, "flydsl", None)
    if "adapters" in request.param:
        install_aiter()
    return set(request.param) - ({"adapters"} if arch == "gfx942" else set())


def explained(op, name):
    case = next(case for case in cases_of(op) if case.name == name)
    return dispatch.explain(op, **case.arguments(torch.device("cpu"))[0])


def test_the_first_usable_implementation_takes_each_call(usable):
    for op, case, ahead in CALLS:
        with warnings.catch_warnings(action="error", category=dispatch.DispatchWarning):
            choice = explained(op, case)
        package = next((package for package in ahead if package in usable), "common")
        listed = _registry.find_backend("amd").implementations(op)
        expected = next(each for each in listed if package in each.name.split("."))
        assert (choice.backend, choice.implementation) == ("amd", expected.imported()), choice


def test_every_op_ends_in_a_gpu_kernel_that_takes_all_calls_and_checks_itself(usable, arch):
    for op in _registry.find_backend("reference").ops:
        *others, last = Route(op, describe_gpu(arch), "amd").candidates
        assert last.implementation and last.check and not last.implementation.declines, op
        assert not any(candidate.broken for candidate in others), op


def test_info_names_what_is_missing(usable, arch, capsys):
    assert main(["info", "--device", arch]) == 0
    report = capsys.readouterr().out
    assert ("FlyDSL is not installed" in report) == ("fly" not in usable)
    assert ("amd.adapters.block_scores:index_score_prefill, then" in report) == ("adapters" in usable)


def test_an_aiter_that_fails_to_import_costs_only_speed(install_aiter):
    install_aiter(on_import="raise RuntimeError('ROCm version file not found')")
    adapter, triton = Route("index_score_prefill", describe_gpu("gfx950"), "amd").candidates
    assert adapter.broken and "ROCm version file not found" in adapter.refusal
    assert triton.implementation


@pytest.mark.parametrize("other", ["gfx90a", "gfx1201", "sm_90"])
def test_other_cards_are_not_served(other):
    (candidate,) = Route("ple_gate", describe_gpu(other), "amd").candidates
    assert candidate.refusal == "needs an AMD GPU of architecture gfx942 or gfx950"
