import pytest
import torch

from dispatch import _errors


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(_errors, "_warned", set())


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # A graph from an earlier run would hide a change in how an op decomposes.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
