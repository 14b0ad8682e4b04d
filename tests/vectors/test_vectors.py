"""Replays the recorded calls, which tie every backend to answers that this library did not compute."""

import functools
import operator
from pathlib import Path

import pytest
import torch

import dispatch
from dispatch.testing.expectations import FP8_SUM_ERROR, FP32_SUM_ERROR, Exact, Rounded, Scores

FILES = sorted(Path(__file__).parent.glob("*.pt"))
FILE_OF = {call["op"]: file for file in FILES for call in torch.load(file, "meta", weights_only=True)}


def expectation(value, rule, mask=None):
    cells = {"want": value, "free": None if mask is None else ~mask}
    if rule == "exact":
        return Exact(**cells)
    if rule == "rounded":
        dtype = torch.float8_e4m3fn if value.dtype == torch.uint8 else value.dtype
        return Rounded(**cells, dtype=dtype, spare_cells=0)
    return Scores(**cells, error={"fp8 sum": FP8_SUM_ERROR, "fp32 sum": FP32_SUM_ERROR}[rule])


def mismatches(call):
    after = call | {"result": dispatch.op(call["op"], *call["args"], **call["kwargs"])}
    for expected in call["expect"]:
        path = expected.pop("path")
        got, want = functools.reduce(operator.getitem, path, after), expected["value"]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{call['name']}: {path}"
        if mismatch := expectation(**expected).judge(str(path), got).mismatch:
            yield f"{call['name']}: {mismatch}"


@pytest.mark.parity_ops(*FILE_OF)
def test_recorded_calls(parity_target):
    op = parity_target.op
    calls = [c for c in torch.load(FILE_OF[op], parity_target.device, weights_only=True) if c["op"] == op]
    with dispatch.use(parity_target.backend):
        taken = [call for call in calls if dispatch.explain(op, *call["args"], **call["kwargs"]).backend]
        if not taken:
            pytest.skip(f"{parity_target.backend} declines every recorded call")
        assert not [mismatch for call in taken for mismatch in mismatches(call)]
