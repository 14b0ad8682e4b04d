"""`dispatch check`: what it prints, and when it fails."""

import json
import shlex

import pytest
from dispatch_backends.reference import minimax_m3

import dispatch
from dispatch._registry import find_backend
from dispatch.cli import main
from dispatch.testing import Size, cases_of

OP = "index_topk_decode"
RIGHT = minimax_m3.index_topk_decode


@pytest.fixture
def check(capsys):
    def run(implementation, *options, **settings):
        with dispatch.registered(dispatch.Backend("acme", -1, {OP: implementation}, **settings)):
            status = main(["check", "--backend", "acme", "--device", "cpu", "--size", "small", *options])
        return status, capsys.readouterr().out

    return run


def wrong(score, topk_idx, *rest, **settings):
    RIGHT(score, topk_idx, *rest, **settings)
    topk_idx[0, 1, 2] += 1


def test_a_right_backend_passes(check):
    status, output = check(RIGHT, "--case", "k1*")
    assert status == 0
    assert f"{OP}       3 passed" in output


def test_a_failure_names_the_element_and_the_command_that_repeats_it(check):
    status, output = check(wrong, "--case", "k1?")
    assert status == 1
    assert "topk_idx[0, 1, 2] is" in output
    command = shlex.split(output.partition("rerun: ")[2].partition("\n")[0])
    assert command[:2] == ["dispatch", "check"]
    status, again = check(wrong, *command[2:])
    assert status == 1
    assert "0 passed, 1 failed" in again
    assert again.splitlines()[:3] == output.splitlines()[:3]


def test_json_goes_to_stdout_alone_or_to_a_file(check, tmp_path):
    status, output = check(wrong, "--case", "k3", "--json")
    report = json.loads(output)
    assert (status, report["ok"], report["passed"], report["failed"]) == (1, False, 0, 1)
    assert {"backend": "acme", "op": OP, "case": "k3", "status": "failed"}.items() <= report["cases"][
        0
    ].items()
    check(wrong, "--case", "k3", "--json", str(tmp_path / "report.json"))
    assert json.loads((tmp_path / "report.json").read_text()) == report


def test_a_skip_gives_its_reason(check):
    def declines(score, topk_idx, *_, **__):
        return None if topk_idx.shape[2] == 15 else "needs k = 15"

    status, output = check(dispatch.Implementation(RIGHT, declines), "--case", "k1*")
    assert status == 0
    assert "1 passed, 2 skipped" in output
    assert "needs k = 15" in output


@pytest.mark.parametrize(
    ("implementation", "options", "settings", "message"),
    [
        (dispatch.Implementation(RIGHT, lambda *_, **__: "never"), ["--case", "k3"], {}, "no case ran"),
        (RIGHT, [], {"unsupported": lambda device: "needs an Acme card"}, "needs an Acme card"),
        (RIGHT, ["--case", "no-such-case"], {}, "no case ran"),
        (RIGHT, ["--case", "k3", "--op", OP, "--op", "ple_gate"], {}, "no case ran for the op ple_gate"),
        ("no_such_module:topk", ["--case", "k3"], {}, "No module named 'no_such_module'"),
        (lambda *_, **__: 1 / 0, ["--case", "k3"], {}, "ZeroDivisionError"),
        (dispatch.Implementation(RIGHT, lambda *_, **__: 1 / 0), ["--case", "k3"], {}, "1 failed"),
    ],
    ids=["all declined", "no device", "no case", "no such op", "no module", "raises", "its check raises"],
)
def test_what_was_not_checked_does_not_pass(check, implementation, options, settings, message):
    status, output = check(implementation, *options, **settings)
    assert status == 1
    assert message in output


@pytest.mark.parametrize("option", ["--backend", "--op", "--device"])
def test_an_unknown_name_is_a_usage_error(capsys, option):
    assert main(["check", option, "nonesuch"]) == 2
    assert "nonesuch" in capsys.readouterr().err


@pytest.mark.parametrize("op", find_backend("reference").ops)
def test_every_op_has_small_and_production_cases(op):
    assert {Size.SMALL, Size.PRODUCTION} <= {case.size for case in cases_of(op)}
