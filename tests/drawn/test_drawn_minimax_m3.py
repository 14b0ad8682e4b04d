"""The MiniMax-M3 ops on drawn shapes, strides and lengths."""

from hypothesis import strategies as st

from dispatch.testing import layouts
from dispatch.testing.cases import index_insert, index_score, index_topk
from dispatch.testing.cases._index_cache import FORMATS
from dispatch.testing.cases._score_rows import PATTERNS
from tests.drawn.strategies import ROW_LAYOUTS, case_settings, drawn_test, lengths_near

CACHES = st.sampled_from(list(FORMATS))
CACHE_LAYOUTS = layouts.packed, layouts.pooled
HEAD_LAYOUTS = *ROW_LAYOUTS, layouts.permuted(1, 0, 2), layouts.permuted(1, 0, 2, within=layouts.sliced)

test_insert = drawn_test(
    {"index_cache_insert": index_insert.build},
    case_settings(
        {"index_k": ROW_LAYOUTS, "index_cache": CACHE_LAYOUTS},
        cache=CACHES,
        slots=st.lists(st.integers(-40, 383), max_size=70, unique=True),
    ),
)

test_score_and_select = drawn_test(
    index_score.BUILDERS,
    case_settings(
        {"index_cache": CACHE_LAYOUTS, **dict.fromkeys(["q_idx", "score", "topk_idx"], HEAD_LAYOUTS)},
        cache=CACHES,
        query=st.sampled_from(list(index_score.QUERIES)),
        heads=st.integers(1, 6),
        query_len=st.integers(1, 9),
        lengths=st.lists(lengths_near(128, 700), min_size=1, max_size=4),
        forced=st.tuples(st.integers(0, 2), st.integers(0, 2)),
        spare=st.integers(0, 2),
    ),
)

test_topk = drawn_test(
    {"index_topk_decode": index_topk.decode, "index_topk_prefill": index_topk.prefill},
    case_settings(
        dict.fromkeys(["score", "topk_idx"], HEAD_LAYOUTS),
        pattern=st.sampled_from(list(PATTERNS)),
        blocks=st.lists(lengths_near(64, 1100), min_size=1, max_size=3),
        heads=st.integers(1, 3),
        query_len=st.integers(1, 3),
        k=st.just(16) | st.integers(1, 64),
        spare_columns=st.integers(0, 5),
    ),
)
