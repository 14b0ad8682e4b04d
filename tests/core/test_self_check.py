"""The first use of an implementation on an architecture where its backend has never been tested."""

from contextlib import ExitStack

import pytest
import torch
from dispatch_backends.reference import minimax_m3 as reference
from small_calls import arguments

import dispatch
from dispatch import Backend, DispatchWarning, Implementation, _declaration, _registry, _self_check
from dispatch._device import describe_gpu
from dispatch.testing import Size, cases_of

OP = "index_topk_decode"
pytestmark = pytest.mark.filterwarnings("error::dispatch.DispatchWarning")


class Kernel:
    """Notes the output of each call. A wrong one swaps the best two blocks."""

    def __init__(self, wrong=False):
        self.wrong, self.outputs = wrong, []

    def __call__(self, score, topk_idx, *args, **kwargs):
        self.outputs.append(topk_idx)
        reference.index_topk_decode(score, topk_idx, *args, **kwargs)
        if self.wrong:
            topk_idx[..., :2] = topk_idx[..., :2].flip(-1)


@pytest.fixture
def add(monkeypatch):
    """Registers a backend, and makes CPU tensors pass for those of an sm_10 card."""

    def add(*implementations, op=OP, tested_on=("sm_90",)):
        backend = Backend("new", 200, {op: implementations}, tested_on=tested_on)
        stack.enter_context(dispatch.registered(backend))

    monkeypatch.setattr(_declaration, "describe", lambda _: describe_gpu("sm_10", 0))
    with ExitStack() as stack:
        yield add


def test_one_case_runs_on_scratch_tensors_before_the_first_call_only(add):
    add(kernel := Kernel())
    call = arguments(OP)
    dispatch.op(OP, **call)
    _registry.forget_routes()
    dispatch.op(OP, **call)
    assert [output is call["topk_idx"] for output in kernel.outputs] == [False, True, True]


@pytest.mark.parametrize("tested_on", [None, ("sm_90", "sm_10")])
def test_nothing_is_checked_on_a_tested_card_or_without_a_list(add, tested_on):
    add(kernel := Kernel(wrong=True), tested_on=tested_on)
    dispatch.op(OP, **arguments(OP))
    assert len(kernel.outputs) == 1


def test_a_mismatch_disables_the_implementation_and_the_next_takes_the_call(add):
    add(wrong := Kernel(wrong=True), right := Kernel())
    call = arguments(OP)
    with pytest.warns(DispatchWarning, match=r"failed its self-check on sm_10: case random: topk_idx"):
        dispatch.op(OP, **call)
    dispatch.op(OP, **call)
    assert (len(wrong.outputs), len(right.outputs)) == (1, 3)
    assert wrong.outputs[0] is not call["topk_idx"]
    assert dispatch.explain(OP, **call).implementation.run is right


def test_a_failed_compile_of_the_callers_own_kernel_disables_it(add):
    def fail_to_compile(call):
        raise RuntimeError("out of shared memory")

    add(Implementation(kernel := Kernel(), warmup=fail_to_compile))
    with pytest.warns(DispatchWarning, match="slow reference .* RuntimeError: out of shared memory"):
        dispatch.op(OP, **arguments(OP))
    assert not kernel.outputs


def test_a_named_backend_that_fails_is_an_error(add):
    add(Kernel(wrong=True))
    with dispatch.use("new"), pytest.raises(dispatch.BackendError, match="failed its self-check"):
        dispatch.op(OP, **arguments(OP))


def test_explain_runs_no_check_and_warmup_does(add):
    add(kernel := Kernel())
    call = arguments(OP)
    assert dispatch.explain(OP, **call).backend == "new"
    assert not kernel.outputs
    dispatch.warmup(OP, **call)
    assert [output is call["topk_idx"] for output in kernel.outputs] == [False]


def test_first_use_in_a_graph_capture_asks_for_a_warm_up(add, monkeypatch):
    add(kernel := Kernel())
    call = arguments(OP)
    with monkeypatch.context() as capture:
        capture.setattr(_self_check, "is_capturing", lambda _: True)
        with pytest.raises(RuntimeError, match=r"call dispatch.warmup\('index_topk_decode'"):
            dispatch.op(OP, **call)
    dispatch.warmup(OP, **call)
    monkeypatch.setattr(_self_check, "is_capturing", lambda _: True)
    dispatch.op(OP, **call)
    assert kernel.outputs[-1] is call["topk_idx"]


def test_running_out_of_memory_disables_nothing(add):
    def compile_once_there_is_room(call):
        if full.pop():
            raise torch.OutOfMemoryError

    full = [False, False, True]
    add(Implementation(Kernel(), warmup=compile_once_there_is_room))
    with pytest.raises(torch.OutOfMemoryError):
        dispatch.op(OP, **arguments(OP))
    dispatch.warmup(OP, **arguments(OP))
    assert dispatch.explain(OP, **arguments(OP)).backend == "new"


def test_the_case_is_one_that_the_implementation_takes(add):
    def declines(score, topk_idx, *_, **__):
        return None if topk_idx.shape[2] == 3 else "needs k = 3"

    add(Implementation(kernel := Kernel(), declines))
    call = arguments(OP)
    dispatch.warmup(OP, **call | {"topk_idx": call["topk_idx"][..., :3]})
    assert [output.shape[2] for output in kernel.outputs] == [3]


def test_an_implementation_that_takes_no_case_is_not_trusted(add):
    call = arguments(OP)
    add(Implementation(Kernel(), lambda score, *_, **__: None if score is call["score"] else "another call"))
    with pytest.warns(DispatchWarning, match="takes none of the small parity cases"):
        dispatch.op(OP, **call)


def test_the_case_has_the_formats_of_the_call(add):
    def score(q_idx, index_cache, *args):
        formats.append((q_idx.dtype, index_cache.dtype))
        reference.index_score_decode(q_idx, index_cache, *args)

    op, formats = "index_score_decode", []
    add(score, op=op)
    case = next(case for case in cases_of(op) if case.name == "fp8-cache-bf16-query")
    dispatch.warmup(op, **case.arguments(torch.device("cpu"))[0])
    assert formats == [(torch.bfloat16, torch.float8_e4m3fn)]


@pytest.mark.parametrize("op", [op for op in dispatch.backends()[-1].ops if cases_of(op)])
def test_a_right_kernel_passes_under_the_defaults_that_engines_set(add, op):
    def run(*args, **kwargs):
        runs.append(op)
        _registry.find_backend("reference").implementations(op)[0].imported().run(*args, **kwargs)

    runs = []
    add(run, op=op)
    call, _ = next(case for case in cases_of(op) if case.size is Size.SMALL).arguments(torch.device("cpu"))
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            dispatch.warmup(op, **call)
    finally:
        torch.set_default_dtype(torch.float32)
    assert runs == [op]
