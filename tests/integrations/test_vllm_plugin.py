"""How the adapters are put in place, in a stand-in package that has vLLM's module names."""

import importlib
import inspect
import logging
import sys

import pytest
import torch

import dispatch
from dispatch._device import describe_gpu
from dispatch.integrations import vllm as adapters
from dispatch.integrations.vllm import _plugin

DEFINER = "vllm.models.step5.nvidia.ops.sparse_indexer"
SCORES, CURRENT = torch.tensor([[3.0, 1, 2, 9]]), torch.tensor([3])
OURS = [[0, 2, 3]]


@pytest.fixture
def write(tmp_path, monkeypatch, caplog):
    """Writes modules of the stand-in. At first it has every function, and a caller of one."""

    def write(module, source):
        file = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        for folder in file.relative_to(tmp_path).parents[:-1]:
            (tmp_path / folder / "__init__.py").touch()
        file.write_text(source)
        return file

    for module, (_, names) in _plugin.REPLACED.items():
        heads = [f"{name}{_plugin._parameters(getattr(adapters, name))}" for name in names]
        write(module, "".join(f"def {head}: return 'theirs'\n" for head in heads))
    write("vllm.caller", f"from {DEFINER} import select_regions as select")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("DISPATCH_VLLM", "1")
    caplog.set_level(logging.INFO)
    yield write
    _plugin._install.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def select(*args, **kwargs):
    result = importlib.import_module("vllm.caller").select(*args, **kwargs)
    return result if isinstance(result, str) else result.tolist()


def on_gpu(monkeypatch, arch):
    monkeypatch.setattr(_plugin, "describe", lambda _: describe_gpu(arch))


@pytest.mark.parametrize("value", [None, "0"])
def test_without_the_variable_nothing_changes(write, monkeypatch, caplog, value):
    monkeypatch.setenv("DISPATCH_VLLM", value) if value else monkeypatch.delenv("DISPATCH_VLLM")
    finders = list(sys.meta_path)
    adapters.register()
    assert sys.meta_path == finders and not caplog.messages
    assert not hasattr(importlib.import_module("vllm.caller").select, "adapter")


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_caller_that_imports_by_name_gets_the_adapter(write, monkeypatch, imported_first):
    on_gpu(monkeypatch, "sm_90")
    if imported_first:
        assert select(SCORES, CURRENT, 2) == "theirs"
    adapters.register()
    assert select(SCORES, CURRENT, 2) == select(topk=2, current=CURRENT, scores=SCORES) == OURS


def test_one_line_lists_every_function_and_no_model_is_imported(write, caplog):
    adapters.register()
    adapters.register()
    assert "vllm" not in sys.modules
    for module, (_, names) in _plugin.REPLACED.items():
        for name in names:
            replacement = getattr(importlib.import_module(module), name)
            assert replacement.adapter is getattr(adapters, name) and name in caplog.messages[0]
            assert inspect.signature(replacement) == inspect.signature(replacement.__wrapped__)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def select_regions(scores, current, k): return 'theirs'", "it takes (scores, current, k)"),
        ("select_regions = None", "has no such function"),
    ],
)
def test_another_signature_or_no_function_is_left_alone(write, caplog, source, message):
    write(DEFINER, source)
    adapters.register()
    assert not hasattr(importlib.import_module("vllm.caller").select, "adapter")
    assert "leaves select_regions alone" in caplog.messages[-1] and message in caplog.messages[-1]
    assert hasattr(importlib.import_module("vllm.models.qwen4_exp.common.ops.ple").ple_gate, "adapter")


def test_a_missing_module_is_named(write, caplog):
    write(DEFINER, "").unlink()
    adapters.register()
    warning, listing = caplog.messages
    assert f"this vLLM has no {DEFINER}" in warning
    assert "select_regions" not in listing and "ple_gate" in listing


def test_an_untimed_gpu_keeps_vllms_kernel_unless_a_backend_is_named(write, monkeypatch):
    on_gpu(monkeypatch, "sm_100")
    adapters.register()
    assert select(SCORES, CURRENT, 2) == "theirs"
    with dispatch.use("reference"):
        assert select(SCORES, CURRENT, 2) == OURS


def test_a_call_that_the_ops_lack_goes_to_vllm_with_one_note(write, monkeypatch, caplog):
    on_gpu(monkeypatch, "sm_90")
    adapters.register()
    assert select(SCORES, CURRENT, 2, paged_prefill=object()) == "theirs"
    assert select(SCORES, CURRENT, 2, "deep_select") == select(SCORES, CURRENT, 2000) == "theirs"
    (note,) = caplog.messages[1:]
    assert "leaves some calls of select_regions to vLLM: paged_prefill" in note


def test_a_kernel_that_raises_is_not_retried_in_vllm(write):
    def faulty(*_, **__):
        raise ValueError("half written")

    adapters.register()
    with (
        dispatch.registered(dispatch.Backend("faulty", -1, {"topk_regions": faulty})),
        dispatch.use("faulty"),
        pytest.raises(ValueError, match="half written"),
    ):
        select(SCORES, CURRENT, 2)
