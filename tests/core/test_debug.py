"""`DISPATCH_DEBUG=1` names a bad value on the device. Without it, the host reads none."""

import re

import pytest
import torch
from small_calls import OPS, arguments, bits
from torch._subclasses import FakeTensorMode

import dispatch
from dispatch import _registry

BAD_VALUES = [
    ("index_cache_insert", "slot_mapping", 1, 1280, "slot_mapping[1] is 1280, but must be at most 1279"),
    ("index_cache_insert", "slot_mapping", 1, 0, "slot_mapping holds 0 more than once"),
    ("index_score_decode", "block_table", (1, 2), 10, "block_table[1, 2] is 10, but must be at most 9"),
    ("index_select_decode", "seq_lens", 2, 301, "seq_lens[2] is 301, but must be at most 300"),
    ("index_score_prefill", "cu_seqlens_q", 0, 1, "cu_seqlens_q[0] is 1, but must be at most 0"),
    ("index_select_prefill", "seq_lens", 0, 1, "seq_lens[0] is 1, but must be at least 2"),
    ("index_topk_decode", "seq_lens", 0, -1, "seq_lens[0] is -1, but must be at least 0"),
    ("indexer_norm_rope", "positions", 5, 300, "positions[5] is 300, but must be at most 299"),
    ("indexer_norm_rope", "decode_ring_base", 1, 0, "decode_ring_base holds 0 more than once"),
    ("summary_update", "ring_base", 0, 37, "ring_base[0] is 37, but must be at most 36"),
    ("summary_scores_decode", "seq_lens", 1, -5, "seq_lens[1] is -5, but must be at least 0"),
    ("paged_mqa_logits", "block_tables", (0, 0), -1, "block_tables[0, 0] is -1, but must be at least 0"),
    ("topk_regions", "current", 0, 38, "current[0] is 38, but must be at most 37"),
    ("summary_select_prefill", "query_start_loc", 3, 7, "query_start_loc[3] is 7, but must be at most 6"),
    ("ple_ngram_ids", "query_start_loc", 2, 1, "query_start_loc[2] is 1, but must be at least 2"),
    ("ple_conv", "state_indices", 0, 2, "state_indices holds 2 more than once"),
    ("ple_gate_conv", "query_start_loc", 1, 3, "query_start_loc.diff()[0] is 3, but must be at most 2"),
]
MEANINGFUL_VALUES = [
    ("index_cache_insert", "slot_mapping", slice(2), -1),
    ("index_score_decode", "seq_lens", 0, 0),
    ("index_topk_prefill", "num_valid_pages", 0, 10**6),
    ("summary_update", "slots", slice(2), -1),
    ("summary_scores_decode", "block_table", 0, -1),
    ("paged_mqa_logits", "seq_lens", 0, 10**6),
    ("topk_regions", "current", 0, -1),
    ("ple_conv", "state_indices", slice(2), 0),
]


@pytest.fixture
def debug(monkeypatch):
    monkeypatch.setenv("DISPATCH_DEBUG", "1")
    _registry.forget_routes()
    yield
    _registry.forget_routes()


def holding(op, name, place, value):
    named = arguments(op)
    named[name][place] = value
    return named


@pytest.mark.parametrize(("op", "name", "place", "value", "message"), BAD_VALUES)
def test_a_bad_value_is_named_before_anything_is_written(debug, op, name, place, value, message):
    named = holding(op, name, place, value)
    before = bits(named)
    with pytest.raises(ValueError, match=f"^{op}: {re.escape(message)}"):
        dispatch.op(op, **named)
    assert bits(named) == before


@pytest.mark.parametrize(("op", "name", "place", "value"), MEANINGFUL_VALUES)
def test_a_value_with_a_meaning_passes(debug, op, name, place, value):
    assert runs_on_a_stub(op, holding(op, name, place, value))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("requests", [0, 3])
def test_a_good_call_passes(debug, op, requests):
    assert runs_on_a_stub(op, arguments(op, requests))


def test_a_table_may_hold_anything_past_the_length(debug):
    named = holding("index_score_decode", "block_table", (0, 2), -1)
    named["seq_lens"][0] = 256
    assert runs_on_a_stub("index_score_decode", named)


def test_tracing_reads_no_values_but_the_compiled_call_does(debug, fresh_compiler):
    op, name, place, value, message = BAD_VALUES[2]
    compiled = torch.compile(dispatch.ops.index_score_decode, backend="aot_eager", fullgraph=True)
    compiled(**arguments(op))
    with pytest.raises(ValueError, match=re.escape(message)):
        compiled(**holding(op, name, place, value))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("op", OPS)
def test_without_debug_the_core_reads_no_value(op):
    named = arguments(op)
    with FakeTensorMode() as mode:
        assert runs_on_a_stub(
            op, {k: mode.from_tensor(v) if torch.is_tensor(v) else v for k, v in named.items()}
        )


def runs_on_a_stub(op, named):
    calls = []
    with dispatch.registered(dispatch.Backend("stub", 1000, {op: lambda *_, **__: calls.append(op)})):
        dispatch.op(op, **named)
    return calls == [op]
