"""The reference against plain loops, on each small case that is in range, and against a worked example."""

import pytest
import torch

import dispatch
from dispatch.testing import Size, cases_of, check_case
from tests.kit.minimax_m3_loops import MinimaxM3
from tests.kit.step5_loops import Step5

LOOPS = {op: backend for backend in [MinimaxM3.backend(), Step5.backend()] for op in backend.ops}


@pytest.mark.parametrize("op", LOOPS)
def test_the_reference_agrees_with_plain_loops(op):
    cases = [case for case in cases_of(op) if case.size is Size.SMALL and case.in_range]
    assert cases
    with dispatch.registered(LOOPS[op]):
        for case in cases:
            try:
                check_case(case, "loops")
            except AssertionError as mismatch:
                pytest.fail(f"{case.name}: {mismatch}")


def test_the_bytes_of_one_nvfp4_group():
    key, cache = torch.zeros(1, 128, dtype=torch.bfloat16), torch.zeros(2, 128, 72, dtype=torch.uint8)
    key[0, 16:21] = torch.tensor([7, -3.5, 0.3125, -0.125, 1.75])
    dispatch.ops.index_cache_insert(key, cache, torch.tensor([130]))
    written = {place: byte for place, byte in enumerate(cache[1].flatten().tolist()) if byte}
    assert written == {136: 0xD7, 137: 0x81, 138: 0x03, 8209: 0x39}
