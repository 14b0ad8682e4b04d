"""Which backend takes a call, and what the caller is told about it."""

import asyncio
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from fresh_python import python
from small_calls import arguments

import dispatch
from dispatch import Backend, Device, Implementation, _declaration, _registry
from dispatch._device import describe, describe_gpu

OP = "index_topk_decode"
pytestmark = pytest.mark.filterwarnings("error::dispatch.DispatchWarning")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def add(ran):
    """Registers a backend that only notes its name in `ran`."""

    def add(name, priority, run=None, declines=None, unsupported=None, warmup=None):
        implementation = Implementation(run or (lambda *_, **__: ran.append(name)), declines, warmup)
        stack.enter_context(dispatch.registered(Backend(name, priority, {OP: implementation}, unsupported)))

    with ExitStack() as stack:
        yield add


@pytest.fixture
def on_a_gpu(monkeypatch):
    """CPU tensors pass for those of a GPU that no built-in backend serves."""
    monkeypatch.setattr(_declaration, "describe", lambda _: describe_gpu("sm_10", 0))
    _registry.forget_routes()
    yield
    _registry.forget_routes()


def call(**changes):
    dispatch.op(OP, **arguments(OP) | changes)


def explain(**changes):
    return dispatch.explain(OP, **arguments(OP) | changes)


def declines_long(*_, max_seq_len, query_len):
    return f"{max_seq_len} tokens are too many" if max_seq_len > 200 else None


def fail(*_, **__):
    raise ZeroDivisionError("planted")


def test_the_highest_priority_wins(add, ran):
    add("low", 10)
    call()
    add("high", 20)
    call()
    assert ran == ["low", "high"]


def test_a_backend_is_gone_after_its_block(ran):
    with dispatch.registered(Backend("brief", 10, {OP: lambda *_, **__: ran.append("brief")})):
        call()
    call()
    assert ran == ["brief"] and explain().backend == "reference"


def test_a_negative_priority_runs_only_by_name(add, ran):
    add("shy", -1)
    call()
    with dispatch.use("shy"):
        call()
    assert ran == ["shy"]


def test_selection_follows_the_tensors_and_not_the_default_device(add, ran):
    add("meta-only", 20, unsupported=lambda device: None if device.type == "meta" else "needs meta")
    add("any", 10)
    on_cpu = arguments(OP)
    on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in on_cpu.items()}
    with torch.device("meta"):
        dispatch.op(OP, **on_cpu)
    dispatch.op(OP, **on_meta)
    assert ran == ["any", "meta-only"]


@pytest.mark.parametrize(
    ("hip", "want"),
    [
        (None, Device("cuda", 3, "nvidia", "sm_94", torch.float8_e4m3fn, "card 3")),
        ("7.0", Device("cuda", 3, "amd", "gfx942", torch.float8_e4m3fnuz, "card 3")),
    ],
)
def test_a_gpu_is_described_by_its_own_index(monkeypatch, hip, want):
    def properties(device):
        return SimpleNamespace(name=f"card {device.index}", major=9, minor=4, gcnArchName="gfx942:xnack-")

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert describe.__wrapped__(torch.device("cuda", 3)) == want


def test_arguments_are_judged_on_every_call_and_the_device_once(add, ran):
    asked = []
    add("short", 20, declines=declines_long, unsupported=asked.append)
    add("any", 10)
    for length in 100, 300, 200:
        call(max_seq_len=length)
    assert ran == ["short", "any", "short"] and asked == [Device("cpu")]


def test_one_backend_tries_its_implementations_in_order(ran):
    first = Implementation(lambda *_, **__: ran.append("first"), declines_long)
    with dispatch.registered(Backend("two", 10, {OP: [first, lambda *_, **__: ran.append("second")]})):
        call(max_seq_len=100)
        call(max_seq_len=300)
    assert ran == ["first", "second"]


def test_a_backend_gets_plain_arguments_and_fills_the_result():
    def gate(key, value, hidden, norm_key_w, norm_query_w, norm_conv_w, eps, *, out):
        assert type(eps) is float
        out[0].fill_(1), out[1].fill_(2)

    for implementation in gate, Implementation(gate, declines=lambda *_: None):
        with dispatch.registered(Backend("filler", 10, {"ple_gate": implementation})):
            gated, normed = dispatch.ops.ple_gate(**arguments("ple_gate") | {"eps": 1})
        assert (gated == 1).all() and (normed == 2).all()


def test_explain_runs_nothing_and_gives_a_reason_for_every_other_backend(add, ran):
    add("elsewhere", 40, unsupported=lambda device: "needs a TPU")
    add("short", 30, declines=declines_long)
    add("any", 20)
    add("unused", 10, run="no_such_module:run")
    choice = explain()
    assert (choice.backend, ran) == ("any", [])
    assert set(choice.reasons) == {backend.name for backend in dispatch.backends()} - {"any"}
    assert choice.reasons["unused"] == "lower priority (10)"
    assert "elsewhere: needs a TPU" in str(choice) and "short: 300 tokens are too many" in str(choice)
    assert explain(max_seq_len=100).backend == "short"


def test_warmup_hands_the_call_to_the_chosen_backend_and_runs_nothing(add, ran):
    calls = []
    add("compiler", 10, warmup=calls.append)
    dispatch.warmup(OP, **arguments(OP))
    assert len(calls) == 1 and not ran
    calls[0]()
    assert ran == ["compiler"]


def test_use_nests_and_is_undone_by_an_error(add, ran):
    add("high", 20)
    add("low", 10)
    with dispatch.use("low"):
        with pytest.raises(ZeroDivisionError), dispatch.use("high"):
            call()
            fail()
        call()
    call()
    assert ran == ["high", "low", "high"]


@pytest.mark.parametrize(
    ("backend", "why"),
    [
        ({"declines": declines_long}, "300 tokens are too many"),
        ({"unsupported": lambda device: "needs a TPU"}, "needs a TPU"),
        ({"run": "no_such_module:run"}, "No module named 'no_such_module'"),
        ({"declines": fail}, "ZeroDivisionError: planted"),
    ],
)
def test_a_named_backend_is_strict(add, ran, backend, why):
    add("named", 10, **backend)
    with dispatch.use("named"):
        assert explain().backend is None
        with pytest.raises(dispatch.BackendError, match=f"{OP}: backend named cannot take this call.*{why}"):
            call()


def test_a_named_backend_must_have_the_op(add):
    add("named", 10)
    with dispatch.use("named"), pytest.raises(dispatch.BackendError, match="does not implement ple_gate"):
        dispatch.op("ple_gate", **arguments("ple_gate"))


def test_use_is_per_thread(add, ran):
    names = ["a", "b"]
    for name in names:
        add(name, -1)
    all_inside = threading.Barrier(3, timeout=60)

    def work(name):
        with dispatch.use(name):
            all_inside.wait()
            call()
            chosen = explain().backend
            all_inside.wait()
        return chosen

    with ThreadPoolExecutor(2) as pool:
        chosen = pool.map(work, names)
        all_inside.wait()
        here = explain().backend
        all_inside.wait()
    assert (list(chosen), sorted(ran), here) == (names, names, "reference")


def test_use_is_per_task(add, ran):
    async def work(name):
        with dispatch.use(name):
            for _ in range(2):
                await asyncio.sleep(0)
                call()

    async def both():
        await asyncio.gather(work("a"), work("b"))

    add("a", -1)
    add("b", -1)
    asyncio.run(both())
    assert ran == ["a", "b", "a", "b"]


def test_the_environment_names_a_backend_and_use_overrides_it():
    script = """
import dispatch
from small_calls import arguments
call = lambda op: dispatch.op(op, **arguments(op))
try: call("ple_gate")
except ValueError as error: print(error)
with dispatch.registered(dispatch.Backend("referee", -1, {"ple_gate": lambda *_, out: print("ran")})):
    call("ple_gate")
    try: call("ple_conv")
    except dispatch.BackendError as error: print(error)
    with dispatch.use("reference"): print(call("ple_conv"))
"""
    unknown, ran, strict, overridden = python("-c", script, DISPATCH_BACKEND="referee").stdout.splitlines()
    assert unknown.startswith("unknown backend 'referee'; did you mean reference?")
    assert strict == "ple_conv: backend referee cannot take this call: does not implement ple_conv"
    assert (ran, overridden) == ("ran", "None")


def test_unknown_names_list_the_near_ones():
    for entry in dispatch.op, dispatch.explain, dispatch.warmup:
        with pytest.raises(ValueError, match="unknown op 'ple_gat'; did you mean ple_gate"):
            entry("ple_gat")
    with pytest.raises(ValueError, match="did you mean reference"), dispatch.use("refrence"):
        pass


def test_a_kernel_that_raises_is_not_retried(add, ran):
    add("faulty", 20, run=fail, declines=lambda *_, **__: None)
    add("next", 10)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            call()
    assert not ran


def warnings_of(*calls):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for changes in calls:
            call(**changes)
    assert all(warning.category is dispatch.DispatchWarning for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("fault", [{"run": "no_such_module:run"}, {"declines": fail}, {"unsupported": fail}])
def test_a_broken_backend_is_skipped_with_one_warning(add, ran, fault):
    add("broken", 20, **fault)
    add("next", 10)
    (message,) = warnings_of({}, {})
    assert f"{OP} skips backend broken" in message and ran == ["next", "next"]


def test_the_reference_on_a_gpu_warns_once_for_each_cause(add, on_a_gpu):
    def declines(*_, max_seq_len, query_len):
        return "one token only" if query_len > 1 else declines_long(max_seq_len=max_seq_len, query_len=1)

    add("fast", 20, declines=declines)
    single = {"query_len": 1, "seq_lens": torch.full((6,), 100)}
    first, second = warnings_of({}, {}, single, single | {"max_seq_len": 299}, single | {"max_seq_len": 100})
    assert "slow reference" in first and "fast: one token only" in first
    assert "fast: 300 tokens are too many" in second


def test_a_gpu_backend_that_fails_to_import_gives_one_warning_with_the_cause(add, on_a_gpu):
    add("fast", 20, run="no_such_module:run")
    (message,) = warnings_of({}, {})
    assert "slow reference" in message and "No module named 'no_such_module'" in message


def test_the_reference_by_name_does_not_warn(on_a_gpu):
    with dispatch.use("reference"):
        assert not warnings_of({})
