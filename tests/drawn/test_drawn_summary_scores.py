"""The Step5 scorers and the prefill select on drawn shapes, strides and lengths."""

from hypothesis import strategies as st

from dispatch.testing import layouts
from dispatch.testing.cases import summary_scores
from tests.drawn.strategies import ROW_LAYOUTS, SUMMARY_CACHE_LAYOUTS, case_settings, drawn_test, lengths_near

SUMMARY_LAYOUTS = {"mean": SUMMARY_CACHE_LAYOUTS, "query": ROW_LAYOUTS, "weights": ROW_LAYOUTS}
PAGES = st.sampled_from([1, 2, 4, 6, 8, 32, 64, 96])

test_decode = drawn_test(
    {"summary_scores_decode": summary_scores.decode},
    case_settings(
        SUMMARY_LAYOUTS,
        lengths=st.lists(lengths_near(512, 1600), min_size=1, max_size=4),
        query_len=st.integers(1, 7),
        groups=st.integers(1, 4),
        page=PAGES,
        capacity=st.none() | st.integers(1, 300),
    ),
)

test_select = drawn_test(
    {"summary_select_prefill": summary_scores.select},
    case_settings(
        SUMMARY_LAYOUTS,
        lengths=st.lists(lengths_near(512, 1100), min_size=3, max_size=3),
        counts=st.lists(st.integers(0, 7), min_size=3, max_size=3),
        padding_rows=st.integers(0, 2),
        groups=st.integers(1, 3),
        page=PAGES,
        topk=st.integers(1, 70),
        four_heads=st.builds(slice, st.integers(0, 21)),
    ),
)

test_logits = drawn_test(
    {"paged_mqa_logits": summary_scores.logits},
    case_settings(
        {"kv_fused": SUMMARY_CACHE_LAYOUTS, "q": ROW_LAYOUTS, "weights": (*ROW_LAYOUTS, layouts.stepped)},
        lengths=st.lists(lengths_near(64, 200), min_size=1, max_size=4),
        rows=st.integers(1, 5),
        heads=st.sampled_from([4, 8, 16, 32, 64]),
        width=st.sampled_from([128, 256]),
        page=PAGES,
        max_seq_len=st.none() | lengths_near(1024, 2100),
    ),
)
