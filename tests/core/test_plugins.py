"""Backends from other packages. A broken one costs a warning and a line in `dispatch info`."""

import sys
import warnings

import pytest
from fresh_python import python
from small_calls import arguments

import dispatch
from dispatch import _registry
from dispatch.cli import main


def plugin_source(name="acme", op="ple_gate", first=""):
    return f"""
import dispatch
{first}

@dispatch.hookimpl
def dispatch_backend() -> dispatch.Backend:
    return dispatch.Backend(
        name="{name}",
        priority=50,
        ops={{"{op}": "acme_kernels:gate"}},
        unsupported=lambda device: None if device.type == "cpu" else "needs a CPU tensor",
    )
"""


BROKEN = {
    "import_raises": ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
    "import_exits": ("raise SystemExit('no licence')", "SystemExit: no licence"),
    "bad_syntax": ("def", "SyntaxError"),
    "no_hook": ("def dispatch_backend(): ...", "no `dispatch_backend` function marked"),
    "hook_raises": (
        plugin_source(first="dispatch = type('D', (), {'hookimpl': dispatch.hookimpl})"),
        "Backend",
    ),
    "hook_has_arguments": ("import dispatch\n@dispatch.hookimpl\ndef dispatch_backend(gpu): ...", "gpu"),
    "no_backend": ("import dispatch\n@dispatch.hookimpl\ndef dispatch_backend(): return 3", "got 3"),
    "duplicate_name": (plugin_source(name="reference"), "'reference' is taken"),
    "unknown_op": (plugin_source(name="typo", op="ple_gat"), "unknown op 'ple_gat'; did you mean ple_gate"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one entry point on the path, and has the plugins found anew."""

    def install(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / f"{module}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[dispatch.backends]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)

    (tmp_path / "acme_kernels.py").write_text("def gate(*arguments, out):\n    out[0].fill_(7)\n")
    monkeypatch.setattr(_registry, "_plugins", None)
    _registry.forget_routes()
    yield install
    _registry.forget_routes()
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def acme_runs():
    gated, _ = dispatch.op("ple_gate", **arguments("ple_gate"))
    return bool((gated == 7).all())


@pytest.mark.filterwarnings("error")
def test_a_package_is_found_and_chosen_and_its_kernels_load_on_first_use(install):
    install("plugin", plugin_source())
    assert dispatch.explain("ple_conv", **arguments("ple_conv")).backend == "reference"
    assert "acme_kernels" not in sys.modules
    assert acme_runs()


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.parametrize("module", ["a_first", "z_last"])
def test_a_broken_plugin_costs_one_warning(install, capsys, fault, module):
    source, cause = BROKEN[fault]
    install(module, source)
    install("plugin", plugin_source())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert acme_runs() and acme_runs()
        with dispatch.use("reference"):
            assert not acme_runs()
    (warning,) = caught
    assert warning.category is dispatch.DispatchWarning
    assert module in str(warning.message) and cause in str(warning.message)
    assert main(["info", "--device", "cpu"]) == 0
    assert str(warning.message) in capsys.readouterr().out


def test_naming_a_backend_that_did_not_load_gives_the_cause(install):
    install("plugin", "import no_such_driver")
    with (
        pytest.warns(dispatch.DispatchWarning),
        pytest.raises(ValueError, match="no_such_driver"),
        dispatch.use("acme"),
    ):
        pass


@pytest.mark.filterwarnings("error")
def test_a_plugin_may_offer_nothing(install):
    install("plugin", "import dispatch\n@dispatch.hookimpl\ndef dispatch_backend(): return None")
    assert not acme_runs()


RUNS_AN_OP = "from small_calls import arguments; dispatch.op('ple_gate', **arguments('ple_gate'))"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("imported_first", [False, True])
def test_a_plugin_may_call_the_library_while_it_is_imported(install, imported_first):
    install("plugin", plugin_source(first=RUNS_AN_OP))
    if imported_first:
        __import__("plugin")
    assert acme_runs()


def test_a_plugin_declares_an_op_by_being_imported(install, tmp_path):
    install(
        "plugin",
        """
from typing import Annotated
import torch, dispatch
from dispatch.arguments import FP32, reads

@dispatch.declare()
def doubled(x: Annotated[torch.Tensor, reads("n", FP32)]) -> torch.Tensor:
    return torch.empty_like(x)

@dispatch.hookimpl
def dispatch_backend():
    return dispatch.Backend("acme", 50, {"doubled": lambda x, out: torch.mul(x, 2, out=out)})
""",
    )
    script = """
import torch, dispatch
print(dispatch.op("doubled", torch.ones(2)).tolist())
try: dispatch.op("doubled", torch.ones(2, 2))
except ValueError as error: print(error)
"""
    result, error = python("-c", script, path=[tmp_path]).stdout.splitlines()
    assert result == "[2.0, 2.0]" and error.startswith("doubled: x has shape [2, 2]")
