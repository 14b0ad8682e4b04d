import re

import pytest
import torch
from small_calls import OPS

import dispatch
from dispatch.cli import main


def op_table(capsys, device):
    """The cells of `dispatch info` by op and backend, and all that it printed."""
    assert main(["info", "--device", device]) == 0
    text = capsys.readouterr().out
    rows = [re.split(r"\s{2,}", line) for line in text.splitlines()]
    (header,) = (row for row in rows if row[0] == "op")
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows if row[0] in OPS}, text


def test_on_a_cpu_the_reference_is_chosen_and_the_others_say_why_not(capsys):
    table, text = op_table(capsys, "cpu")
    assert {(table[op]["reference"], table[op]["nvidia"]) for op in OPS} == {("chosen", "no")}
    assert "nvidia: needs an NVIDIA GPU" in text


@pytest.mark.parametrize(
    ("arch", "vendor", "fp8"),
    [("sm_90", "nvidia", "e4m3fn"), ("gfx942", "amd", "e4m3fnuz"), ("gfx950", "amd", "e4m3fn")],
)
def test_a_gpu_need_not_be_here(capsys, arch, vendor, fp8):
    asked = []
    with dispatch.registered(dispatch.Backend("spy", 1000, {"ple_gate": print}, asked.append)):
        table, text = op_table(capsys, arch)
    assert set(asked) == {dispatch.Device("cuda", None, vendor, arch, getattr(torch, f"float8_{fp8}"))}
    assert f"cuda ({arch})" in text and table["ple_gate"]["spy"] == "chosen"
    assert table["index_score_decode"]["nvidia"] == ("chosen" if vendor == "nvidia" else "no")


def test_a_backend_that_declines_some_calls_is_marked(capsys):
    picky = dispatch.Implementation(print, declines=lambda *_: None)
    with dispatch.registered(dispatch.Backend("picky", 50, {"ple_gate": picky})):
        table, _ = op_table(capsys, "cpu")
    assert (table["ple_gate"]["picky"], table["ple_conv"]["picky"]) == ("chosen (some calls)", "no")


def test_several_implementations_are_listed_in_order_with_the_self_check(capsys):
    absent = dispatch.Implementation("acme:gate", unsupported=lambda device: "needs acme")
    ops = {"ple_gate": [absent, dispatch.Implementation(min, declines=lambda *_: None), max]}
    with dispatch.registered(dispatch.Backend("mixed", 500, ops, tested_on=["gfx942"])):
        (table, untried), (_, tested) = op_table(capsys, "gfx950"), op_table(capsys, "gfx942")
    assert table["ple_gate"]["mixed"] == "chosen"
    assert "mixed: needs acme" in tested and "mixed, ple_gate: builtins:min, then builtins:max" in tested
    assert "mixed: untried" in untried and "mixed: untried" not in tested


def test_an_unknown_device_is_an_error(capsys):
    assert main(["info", "--device", "h100"]) == 2
    assert "no device 'h100'" in capsys.readouterr().err
