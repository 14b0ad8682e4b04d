"""The harness. A test that needs a duration moves a clock of its own."""

import json
import time

import pytest
import torch
from dispatch_backends.reference.ple import ple_ngram_ids as right_ids

import dispatch
from dispatch import bench
from dispatch.bench import Hardware, Staged, Steps, _timing
from dispatch.cli import main

OP, CPU = "ple_ngram_ids", torch.device("cpu")
(WORKLOAD,) = (workload for workload in bench.SIZES["small"] if workload.op == OP)
HARDWARE = Hardware("test", bytes_per_second=1e9, flops_per_second=1e9, empty_kernel_us=1, cache_bytes=0)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(_timing, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(bench, "measure_hardware", lambda device: HARDWARE)


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for what a test adds to its one element."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def result_of(implementation, hardware=HARDWARE):
    with dispatch.registered(dispatch.Backend("mine", -1, {OP: implementation})):
        (result,) = bench.measure(WORKLOAD, ["mine"], CPU, hardware)
    return result


def wrong_ids(*args, out):
    right_ids(*args, out=out)
    out[5, 3] += 1


def test_time_floor_and_scratch_are_those_of_one_call(clock):
    def run(*args, out):
        torch.empty(2**26, dtype=torch.uint8)
        right_ids(*args, out=out)
        clock[0] += 250e-6

    result = result_of(run)
    assert (result.status, result.bound, result.host_us) == ("timed", "memory", None)
    assert result.device_us == pytest.approx(250)
    assert result.floor_us == pytest.approx(1024 * (4 + 16 * 8) / 1e3)
    assert result.extra_bytes == 2**26


@pytest.mark.parametrize(("cache_bytes", "sets"), [(0, 4), (1024 * 132, 8), (2**30, 32)])
def test_calls_take_turns_on_enough_arguments_to_overflow_the_cache(clock, cache_bytes, sets):
    inputs = set()

    def run(*args, out):
        inputs.add(args[0].data_ptr())
        right_ids(*args, out=out)
        clock[0] += 1e-6

    result_of(run, Hardware(**vars(HARDWARE) | {"cache_bytes": cache_bytes}))
    assert len(inputs) == sets


def test_a_wrong_answer_is_named_and_not_timed():
    result = result_of(wrong_ids)
    assert (result.status, result.device_us) == ("failed", None) and "result[5, 3]" in result.message


def test_a_refusal_is_a_skip_and_a_crash_or_a_broken_import_a_failure():
    declined = result_of(dispatch.Implementation(right_ids, declines=lambda *_: "too wide"))
    assert (declined.status, declined.message) == ("skipped", "mine: too wide")
    crashed = result_of(lambda *_, out: 1 / 0)
    assert (crashed.status, crashed.message) == ("failed", "ZeroDivisionError: division by zero")
    broken = result_of("no_such_module:run")
    assert broken.status == "failed" and "No module named 'no_such_module'" in broken.message


def test_only_the_launch_of_a_staged_kernel_is_timed(clock):
    def lasting(seconds, value):
        clock[0] += seconds
        return value

    @Staged
    def foreign(*args):
        ids = torch.empty(1024, 16, dtype=torch.int64)
        right_ids(*args, out=ids)
        return lasting(1, Steps(lambda: lasting(7e-6, ids.T), lambda result: lasting(1, result.T)))

    result = result_of(foreign)
    assert result.status == "timed" and result.device_us == pytest.approx(7)


@pytest.mark.parametrize("size", bench.SIZES)
def test_every_op_has_workloads_with_distinct_names(size):
    workloads = bench.SIZES[size]
    local_ops = {op for op in dispatch.ops.__all__ if op.islower() and not op.endswith("_cp")}
    assert {workload.op for workload in workloads} == local_ops
    assert len({workload.name for workload in workloads}) == len(workloads)


def test_the_command_writes_a_table_json_and_a_plot(tmp_path, capsys):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")]
    assert main(["bench", "--device", "cpu", "--backend", "reference", *files]) == 0
    names = [workload.name for workload in bench.SIZES["small"]]
    printed, report = capsys.readouterr(), json.loads((tmp_path / "run.json").read_text())
    assert [result["workload"] for result in report["results"] if result["device_us"] > 0] == names
    assert report["ok"] and report["hardware"]["name"] == "test" and "torch" in report["versions"]
    for text in printed.out, printed.err, (tmp_path / "run.svg").read_text():
        assert all(name in text for name in names)


def test_the_command_exits_with_1_for_a_wrong_backend(capsys):
    with dispatch.registered(dispatch.Backend("wrong", 1, {OP: wrong_ids})):
        chosen = ["--backend", "wrong", "--backend", "reference"]
        assert main(["bench", "--device", "cpu", "--op", OP, *chosen, "--check-only", "--json"]) == 1
    printed = capsys.readouterr()
    statuses = {result["backend"]: result["status"] for result in json.loads(printed.out)["results"]}
    assert statuses == {"wrong": "failed", "reference": "checked"} and "FAILED" in printed.err


def test_workloads_are_chosen_by_whole_words(capsys):
    assert main(["bench", "--size", "production", "--list", "--workload", "tokens=1 fused"]) == 0
    assert capsys.readouterr().out == "indexer_norm_rope tokens=1 groups=1 fused\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--op", "ple_gat"], "did you mean ple_gate"),
        (["--workload", "nothing"], "no small workload matches"),
        (["--backend", "nvidia"], "needs an NVIDIA GPU"),
        (["--json", "no/such/folder.json"], "cannot write no/such/folder.json"),
        (["--plot", "plot.txt"], "must end in .png"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(capsys, options, message):
    assert main(["bench", "--device", "cpu", *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "[1/" not in printed.err


def test_the_cpu_is_measured(monkeypatch):
    monkeypatch.undo()
    hardware = bench.measure_hardware(CPU)
    assert hardware.name == "cpu" and min(hardware.bytes_per_second, hardware.flops_per_second) > 0
