"""The comparison that benchmarks/beside_peers.py prints."""

import importlib
from pathlib import Path

import pytest

from dispatch.bench import SIZES, Hardware, Report, Result


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("beside_peers")


@pytest.mark.parametrize(
    ("peer", "best", "floor", "goal"),
    [(40, 40, 10, 20), (400, 400, 10, 30), (110, 110, 90, 100.5), (40, 12, 10, 12), (1.3, 1.3, 0.9, 1.3)],
)
def test_the_goal_rule(script, peer, best, floor, goal):
    assert script.goal.goal_us(peer, best, floor) == pytest.approx(goal)


def test_every_rival_figure_belongs_to_a_workload(script):
    names = {workload.name.replace("nvfp4", "fp8") for workload in SIZES["production"]}
    assert {name.replace("nvfp4", "fp8") for name in script.goal.RIVALS_ON_H100} <= names


def test_only_workloads_that_both_got_right_are_compared(script):
    def result(tokens, backend, time):
        return Result(f"ple_gate tokens={tokens}", "ple_gate", backend, 1, 0, 20, "memory", device_us=time)

    times = [(1, 10, 80), (32, 16, 32), (256, 5, None), (512, None, 5)]
    results = [r for n, ours, peer in times for r in (result(n, "nvidia", ours), result(n, "peer", peer))]
    rows = script.compare(Report(Hardware("NVIDIA H100", 1, 1, 1, 1), results))
    assert [(row.best, row.goal) for row in rows] == [(80, 40), (3.2, 3.2)]
    assert "2 workloads: 4.00× the peer's speed, 1.12× the goal's time" in script.describe(rows)
