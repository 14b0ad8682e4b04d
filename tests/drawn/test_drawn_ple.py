"""The PLE ops on drawn shapes, strides and batches."""

import torch
from hypothesis import strategies as st

from dispatch.testing import layouts
from dispatch.testing.cases import ple_conv, ple_gate, ple_ngram_ids
from tests.drawn.strategies import ROW_LAYOUTS, case_settings, drawn_test

STREAMS = {
    "streams": st.integers(1, 2),
    "width": st.sampled_from([8, 40, 64]) | st.integers(1, 70),
    "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
}
OR_FP32 = st.sampled_from([None, torch.float32])
STATE_LAYOUTS = ple_conv.CHANNELS_LAST, layouts.packed, layouts.pooled, layouts.stepped


@st.composite
def batches(draw):
    mode, drafts = draw(st.sampled_from(list(ple_conv.COUNTS))), draw(st.integers(1, 5))
    count = {"decode": st.just(1), "spec": st.integers(0, drafts), "prefill": st.integers(0, 20)}[mode]
    counts = draw(st.lists(count, min_size=1, max_size=3))
    slots = draw(st.permutations(range(len(counts) + 2)))[: len(counts)]
    fresh = draw(st.lists(st.integers(0, len(counts) - 1), max_size=1))
    return {"mode": mode, "drafts": drafts, "counts": counts, "slots": slots, "fresh": fresh}


test_ngram_ids = drawn_test(
    {"ple_ngram_ids": ple_ngram_ids.build},
    case_settings(
        {"output": (*ROW_LAYOUTS, layouts.permuted(1, 0))},
        counts=st.lists(st.integers(0, 5), min_size=1, max_size=20),
        padding=st.integers(0, 3),
        context=st.integers(1, 4),
        heads=st.integers(1, 9),
        multipliers=st.sampled_from([2**45, 2**63 - 1]),
        given_output=st.booleans(),
    ),
)

test_gate = drawn_test(
    {"ple_gate": ple_gate.build},
    case_settings(
        dict.fromkeys(["key", "value", "hidden"], ROW_LAYOUTS),
        rows=st.integers(1, 4),
        weight_dtype=OR_FP32,
        **STREAMS,
    ),
)

test_conv = drawn_test(
    ple_conv.BUILDERS,
    st.builds(
        dict.__or__,
        batches(),
        case_settings(
            {"conv_state": STATE_LAYOUTS, **dict.fromkeys(["inputs", "residual", "hidden"], ROW_LAYOUTS)},
            taps=st.integers(1, 5),
            dilation=st.integers(1, 3),
            padding=st.integers(0, 3),
            other_rows=st.none() | st.integers(0, 2),
            spare_entries=st.integers(0, 2),
            state_dtype=OR_FP32,
            extra=st.booleans(),
            **STREAMS,
        ),
    ),
)
