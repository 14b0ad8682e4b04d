"""Turns a Hypothesis strategy over a case builder's settings into a parity test on every backend."""

import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dispatch.testing import Skip, check_case, layouts, make_case

EXAMPLES = int(os.environ.get("DRAWN_EXAMPLES", "6"))
"""For each op and backend."""

ROW_LAYOUTS = layouts.packed, layouts.unaligned, layouts.padded, layouts.sliced
"""Those that keep a last stride of 1."""
SUMMARY_CACHE_LAYOUTS = layouts.packed, layouts.pooled, layouts.unaligned


def case_settings(layouts_by_name=None, /, **strategies):
    """Draws these settings of a builder, a layout for each named tensor, and the form of the metadata."""
    choices = {name: st.sampled_from(among) for name, among in (layouts_by_name or {}).items()}
    return st.fixed_dictionaries(
        {
            **strategies,
            "layouts": st.fixed_dictionaries(choices),
            "index_dtype": st.sampled_from([torch.int32, torch.int64]),
            "index_layout": st.sampled_from([*ROW_LAYOUTS, layouts.stepped]),
        }
    )


def lengths_near(edge, most):
    """From 0 to `most`, and often within 2 of a multiple of `edge`."""
    near = st.builds(
        lambda count, step: count * edge + step, st.integers(1, most // edge), st.integers(-2, 2)
    )
    return (near | st.integers(0, most)).map(lambda length: min(max(length, 0), most))


def drawn_test(builders, strategy):
    """A test of each op in `builders`. `strategy` draws what `make_case` takes. Every run draws the same."""

    @pytest.mark.parity_ops(*builders)
    def test(parity_target):
        backend, device, op = parity_target.backend, parity_target.device, parity_target.op
        skips, errors = [], []

        # Hypothesis starts with the simplest draw, so that one is extra.
        @settings(
            max_examples=EXAMPLES + 1,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def agrees(drawn):
            try:
                errors.append(check_case(make_case(op, "drawn", builders[op], **drawn), backend, device))
            except Skip as skip:
                skips.append(str(skip))

        agrees()
        if not errors:
            pytest.skip(skips[0])

    return test
