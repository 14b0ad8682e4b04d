"""The reference against plain loops, on every small case whose values are in range."""

import pytest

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
