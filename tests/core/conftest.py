import pytest

from dispatch import _errors


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(_errors, "_warned", set())
