"""`dispatch demo`."""

from dispatch_backends.reference import ple

import dispatch
from dispatch import demo
from dispatch.cli import main
from tests.core.small_calls import OPS


def test_the_demo_runs_and_checks_every_op(capsys):
    assert main(["demo"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert {op for phase, op, *_ in rows if phase in ("prefill", "decode")} == set(OPS)


def test_the_demo_fails_on_a_wrong_backend(capsys, monkeypatch):
    def wrong(*arguments, out):
        ple.ple_ngram_ids(*arguments, out=out)
        out[0, 1] += 1

    monkeypatch.setattr(demo, "FAMILIES", {"PLE": demo.serve_ple})
    with dispatch.registered(dispatch.Backend("acme", 50, {"ple_ngram_ids": wrong})):
        assert main(["demo", "--device", "cpu"]) == 1
    assert "WRONG: result[0, 1] is" in capsys.readouterr().out
