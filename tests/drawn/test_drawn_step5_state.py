"""Step5's norm-rope, summary update and top-k on drawn shapes, strides and lengths."""

import torch
from hypothesis import strategies as st

from dispatch.testing import layouts
from dispatch.testing.cases import norm_rope, summary_update, topk_regions
from dispatch.testing.cases._score_rows import PATTERNS
from tests.drawn.strategies import ROW_LAYOUTS, SUMMARY_CACHE_LAYOUTS, case_settings, drawn_test, lengths_near

STATE = {"per_page": st.integers(1, 8), "spread": st.sampled_from([0, 70]), "padding": st.booleans()}
PROJECTIONS = {
    "groups": st.integers(1, 4),
    "heads": st.integers(1, 9),
    "rotated": st.just(32) | st.integers(1, 128).map(lambda pairs: 2 * pairs),
    "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
    "in_fp32": st.sets(st.sampled_from(norm_rope.PARAMETERS)),
    "zero_centered": st.booleans(),
    "native_rope": st.booleans(),
}

test_norm_rope = drawn_test(
    {"indexer_norm_rope": norm_rope.norm_rope},
    case_settings(
        {
            "decode_cache": SUMMARY_CACHE_LAYOUTS,
            **dict.fromkeys([*norm_rope.INPUTS, "decode_z"], ROW_LAYOUTS),
        },
        positions=st.lists(lengths_near(8, norm_rope.TABLE_ROWS - 1), min_size=4, max_size=7),
        updated=st.none() | st.integers(0, 4),
        capacity=st.integers(7, 20),
        **PROJECTIONS,
        **STATE,
    ),
)

test_summary_update = drawn_test(
    {"summary_update": summary_update.update},
    case_settings(
        {
            "mean": SUMMARY_CACHE_LAYOUTS,
            "ring": ROW_LAYOUTS,
            "key": (*ROW_LAYOUTS, layouts.stepped),
            "z": ROW_LAYOUTS,
        },
        chunks=st.lists(st.tuples(st.integers(0, 200), lengths_near(8, 30)), min_size=1, max_size=4),
        capacity=st.integers(8, 30),
        unowned=st.integers(0, 9),
        **STATE,
    ),
)

test_topk_regions = drawn_test(
    {"topk_regions": topk_regions.select},
    case_settings(
        {"scores": ROW_LAYOUTS},
        pattern=st.sampled_from(list(PATTERNS)),
        current=st.lists(lengths_near(512, 4200) | lengths_near(8192, 34000), min_size=1, max_size=2),
        topk=st.just(512) | st.integers(1, 1024),
        sort=st.booleans(),
    ),
)
