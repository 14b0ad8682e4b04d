"""The matrix as pytest tests. In a root `conftest.py`: `pytest_plugins = ["dispatch.testing.pytest_plugin"]`.

A test that takes `parity_cell` runs for each backend, device, op and case. One that takes `parity_target`
runs for each backend, device and op, or for the ops that its `parity_ops` mark names.
"""

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterator

import pytest

from .._backend import Backend
from .._selection import registered
from ._case import Size
from ._matrix import Cell, Target, cells, targets

_MARK = "parity_matrix"
_SIMULATORS = pytest.StashKey[list[Backend]]()


class _Hooks:
    @pytest.hookspec
    def pytest_dispatch_simulators(self, config: pytest.Config) -> list[Backend] | None:
        """Slow backends that no package installs. Only parity tests see them, and give them small cases."""


def check(cell: Cell) -> None:
    """The body of a parity test."""
    __tracebackhide__ = True
    outcome = cell.run()
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    if outcome.status == "failed":
        raise AssertionError(f"{outcome.message}\nrerun: pytest -m {_MARK} {cell.options}") from outcome.cause


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dispatch", "the parity matrix of kernel-dispatch")
    for name in "backend", "op", "device", "case":
        group.addoption(f"--{name}", action="append", default=[], help=f"only this {name}; may be repeated")
    group.addoption("--size", choices=[size.name.lower() for size in Size], help="the largest cases to run")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK}: a cell of the parity matrix")
    config.addinivalue_line("markers", "parity_ops(*ops): the ops that `parity_target` takes")
    config.pluginmanager.register(_RequireOneCell())


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    config.stash[_SIMULATORS] = [*itertools.chain(*config.hook.pytest_dispatch_simulators(config=config))]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    with _simulating(config, metafunc.fixturenames):
        if "parity_target" in metafunc.fixturenames:
            only = metafunc.definition.get_closest_marker("parity_ops")
            chosen = [target for target in _chosen_targets(config) if not only or target.op in only.args]
            metafunc.parametrize("parity_target", chosen, ids=str)
        if "parity_cell" in metafunc.fixturenames:
            mark = getattr(pytest.mark, _MARK)
            found = [pytest.param(cell, id=str(cell), marks=mark) for cell in _chosen_cells(config)]
            if not found:
                raise pytest.UsageError("no parity case matches")
            metafunc.parametrize("parity_cell", found)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    with _simulating(item.config, getattr(item, "fixturenames", ())):
        return (yield)


@contextlib.contextmanager
def _simulating(config: pytest.Config, fixtures: Collection[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "parity_cell" in fixtures or "parity_target" in fixtures:
            for backend in config.stash[_SIMULATORS]:
                stack.enter_context(registered(backend))
        yield


def _chosen_targets(config: pytest.Config) -> list[Target]:
    try:
        found, refusals = targets(*map(config.getoption, ("backend", "op", "device")))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    if not found:
        raise pytest.UsageError("; ".join(["no backend can run the chosen ops here", *refusals]))
    return found


def _chosen_cells(config: pytest.Config) -> Iterator[Cell]:
    simulated = {backend.name for backend in config.stash[_SIMULATORS]}
    size = Size[config.getoption("size").upper()] if config.getoption("size") else None
    for target in _chosen_targets(config):
        usual = Size.SMALL if target.backend in simulated else None
        yield from cells(target, config.getoption("case"), size or usual)


class _RequireOneCell:
    """Fails a session whose every cell was skipped. It reads reports, so it works under xdist too."""

    def __init__(self) -> None:
        self.outcomes: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _MARK in report.keywords and (report.when == "call" or report.skipped):
            self.outcomes.add(report.outcome)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.outcomes == {"skipped"} and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.outcomes == {"skipped"}:
            terminalreporter.write_line(
                "FAILED: every parity case was skipped, so nothing was checked", red=True
            )
