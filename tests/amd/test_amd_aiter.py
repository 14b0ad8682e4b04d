"""The AITER adapters, against a stand-in with AITER's signatures and limits."""

import dataclasses
import functools

import pytest
import torch
from dispatch_backends import amd

import dispatch
from dispatch._device import describe_gpu
from dispatch.testing import Size, Skip, cases_of, check_case

NAME = "aiter-stand-in"
ADAPTERS = {
    op: dataclasses.replace(each, unsupported=None)
    for op, implementations in amd.dispatch_backend().ops.items()
    for each in implementations
    if ".adapters." in each.name
}
ITS_KIND = {
    "index_score_decode": {"cache": "fp8", "query": "fp8"},
    "index_score_prefill": {"cache": "fp8", "query": "fp8", "heads": 2},
    "index_topk_decode": {"spare_columns": 600},
    "index_topk_prefill": {"spare_columns": 600},
    "paged_mqa_logits": {"heads": 32, "width": 128},
}
"""Settings that bring a case within AITER's limits."""


@pytest.fixture(autouse=True)
def adapters():
    with dispatch.registered(dispatch.Backend(NAME, -1, ADAPTERS)):
        yield


def adapted(case, **settings):
    return dataclasses.replace(case, build=functools.partial(case.build, **ITS_KIND[case.op] | settings))


def call_of(op, **settings):
    return adapted(cases_of(op)[0], **settings).arguments(torch.device("cpu"))[0]


def refusal(op, **settings):
    with dispatch.use(NAME):
        return dispatch.explain(op, **call_of(op, **settings)).reasons.get(NAME)


@pytest.mark.parametrize("op", ADAPTERS)
def test_each_small_case_is_right_or_turned_down(install_aiter, op):
    install_aiter()
    taken = set()
    for case in cases_of(op):
        if case.size is Size.SMALL:
            try:
                check_case(adapted(case), NAME)
            except Skip:
                continue
            except AssertionError as error:
                raise AssertionError(f"{case.name}: {error}") from error
            taken.add(case.name)
    assert len(taken) >= 20
    assert "out-of-range-lengths" in taken


@pytest.mark.parametrize("op", ADAPTERS)
def test_the_self_check_finds_a_case_for_the_oldest_aiter(install_aiter, op):
    install_aiter(("    rank=0,\n    world=1,\n", ""), ("1, 2, 4", "1, 2"))
    with (
        dispatch.registered(dispatch.Backend("untried", -1, ADAPTERS, tested_on=())),
        dispatch.use("untried"),
    ):
        dispatch.warmup(op, **call_of(op, **{"heads": 2} | ITS_KIND[op]))
        assert dispatch.explain(op, **call_of(op, **{"heads": 2} | ITS_KIND[op])).backend == "untried"


def test_four_heads_need_the_builds_with_context_parallelism(install_aiter):
    install_aiter(("    rank=0,\n    world=1,\n", ""))
    assert refusal("index_score_decode", heads=4) == "AITER's scorer takes 1 or 2 heads"


def test_arguments_go_by_keyword(install_aiter):
    install_aiter(
        ("    query_len=1,\n    max_seq_len=0,\n", "    query_len=1,\n    waves=0,\n    max_seq_len=0,\n")
    )
    assert check_case(adapted(cases_of("index_score_decode")[0]), NAME) == 0


@pytest.mark.parametrize(
    ("op", "edit", "reason"),
    [
        ("index_score_decode", ("key_cache_idx", "keys"), "pa_sparse_block_score_decode takes (q_idx, keys,"),
        ("index_score_prefill", ("    cu_seqlens_q,\n", "    cu_seqlens_q,\n    scales,\n"), "does not fit"),
        ("index_topk_decode", ("def pa_sparse_block_topk", "def renamed"), "topk does not exist"),
        ("paged_mqa_logits", ("Preshuffle=False", "Preshuffle=True"), "only a preshuffled cache"),
        ("paged_mqa_logits", ("    Preshuffle=False,\n", ""), "does not fit"),
    ],
)
def test_a_release_that_does_not_fit_is_turned_down_with_the_reason(install_aiter, op, edit, reason):
    install_aiter(edit)
    assert reason in refusal(op)


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        ({}, None),
        ({"distribution": "aiter"}, "AITER (amd-aiter) is not installed"),
        ({"modules": ["ops/topk.py"]}, "AITER 0.1.27 has no ops/msa_attention.py"),
    ],
)
def test_detection_imports_nothing(install_aiter, installed, reason):
    install_aiter(**installed, on_import="raise SystemError('imported')")
    adapter, _ = amd.dispatch_backend().ops["index_score_prefill"]
    assert adapter.unsupported(describe_gpu("gfx950")) == reason
