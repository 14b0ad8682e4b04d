import importlib
import sys
from pathlib import Path

import pytest

from dispatch import _errors, _registry

_STAND_IN = Path(__file__).with_name("aiter_stand_in.py")
_MODULES = "ops/msa_attention.py", "ops/flydsl/kernels/mqa_logits/fp8_paged_mqa_logits.py"


@pytest.fixture
def install_aiter(tmp_path, monkeypatch):
    """Puts a stand-in on `sys.path`, as pip would. Each pair of `edits` replaces a piece of its source."""

    def install(*edits, distribution="amd_aiter", modules=_MODULES, on_import=""):
        source = _STAND_IN.read_text()
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        files = {f"aiter/{module}": source for module in modules} | {
            "aiter/__init__.py": on_import,
            "aiter/jit/core.py": "",
            f"{distribution}-0.1.27.dist-info/METADATA": f"Name: {distribution}\nVersion: 0.1.27\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    if importlib.util.find_spec("aiter"):
        pytest.skip("a real AITER is installed, and `dispatch check` tests that")
    monkeypatch.setattr(_errors, "_warned", set())
    yield install
    for name in [
        name for name in sys.modules if name.startswith(("aiter", "dispatch_backends.amd.adapters"))
    ]:
        del sys.modules[name]
    _registry.forget_routes()
