"""The nvidia backend's kernels compile for Hopper with no register spill, and only in the warm-up."""

from importlib.metadata import version
from unittest import mock

import pytest
import torch
from dispatch_backends.nvidia import ARCHITECTURES

import dispatch
from dispatch._registry import find_backend
from tests.core import small_calls
from tests.kernels import offline

SERVING = [(1, 2**20), (2, 129), (3, 1000), (8, 20_000), (16, 300), (17, 4096), (257, 2**17), (8192, 9000)]
"""Requests, and the longest one's tokens."""


@pytest.fixture(scope="module")
def compiler():
    with offline.compiler("sm_90") as process:
        yield process


@pytest.mark.parametrize("op", find_backend("nvidia").ops)
def test_production_kernels_fit(compiler, op, request):
    kernels = compiler.submit(offline.production_kernels, "nvidia", op, "sm_90").result()
    print(*kernels, sep="\n")
    if op == "summary_select_prefill" and not version("triton").startswith("3.6."):
        reason = "tuned to 255 registers under Triton 3.6; under 3.8 one variant spills 16 bytes"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    offline.require_fit(kernels, "sm_90")


@pytest.mark.parametrize("card", [card for card in ARCHITECTURES if card != "sm_90"])
def test_production_kernels_fit_the_untried_cards(card, pytestconfig):
    if pytestconfig.getoption("size") != "production":
        pytest.skip("takes minutes; run with --size production")
    with offline.compiler(card) as process:
        for op in find_backend("nvidia").ops:
            kernels = process.submit(offline.production_kernels, "nvidia", op, card).result()
            assert kernels or op.endswith("_prefill"), op
            assert [k for k in kernels if k.shared_bytes > offline.CARDS[card].shared_bytes] == []


def variants(op, *sizes):
    """What a call would compile. A call with `sizes` has its metadata off alignment."""
    with torch.device("meta"):
        arguments = small_calls.arguments(op, *sizes)
    for name, tensor in small_calls.tensors(arguments).items():
        if sizes and tensor.dtype in (torch.int32, torch.int64) and name != "topk_idx":
            arguments[name] = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)
    with mock.patch("triton.compile", lambda source, *_: (str(source.signature), str(source.attrs))):
        launches = offline.launches("nvidia", op, arguments)
        return {(launcher, offline.build(launcher, tensors, "sm_90")) for launcher, tensors in launches}


def compiled_after_warmup(op):
    warm = variants(op)
    return [
        f"{sizes}: {launcher.settings} {'needs another alignment' if launcher in dict(warm) else 'is new'}"
        for sizes in SERVING
        for launcher, _ in variants(op, *sizes) - warm
    ]


@pytest.mark.parametrize("op", small_calls.OPS)
def test_no_batch_size_or_length_needs_another_kernel(compiler, op):
    late = compiler.submit(compiled_after_warmup, op).result()
    assert not late, "\n".join(late)


@pytest.mark.parity_ops(*small_calls.OPS)
def test_warmup_changes_nothing_and_leaves_nothing_to_compile(parity_target):
    op, device = parity_target.op, parity_target.device
    arguments = small_calls.arguments(op)
    before = small_calls.tensors(arguments)
    placed = {name: tensor.to(device, copy=True) for name, tensor in before.items()}
    with dispatch.use(parity_target.backend):
        if not dispatch.explain(op, **arguments | placed).backend:
            pytest.skip(f"{parity_target.backend} declines the call")
        dispatch.warmup(op, **arguments | placed)
        assert small_calls.bits(placed) == small_calls.bits(before)
        if device.type == "cuda":
            with mock.patch("triton.compile", side_effect=AssertionError("compiled after the warm-up")):
                dispatch.op(op, **arguments | placed)
