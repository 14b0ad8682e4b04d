"""Each adapter's conventions, against the op behind it."""

from types import SimpleNamespace

import pytest
import torch

import dispatch
from dispatch.integrations import vllm as adapters
from tests.core.small_calls import arguments, bits

FORCED = [(0, 0), (0, 1), (1, 2), (5, 5)]


def decode_call(initial=0, local=1):
    named = arguments("index_select_decode", length=900) | {"init_blocks": initial, "local_blocks": local}
    batch = [named[name] for name in ("q_idx", "index_cache", "block_table", "seq_lens", "max_seq_len")]
    return named, batch, (initial, local, 2, named["query_len"], 4)


@pytest.mark.parametrize(("initial", "local"), FORCED)
def test_decode_fills_the_first_rows_of_a_larger_token_major_buffer(initial, local):
    named, batch, options = decode_call(initial, local)
    dispatch.ops.index_select_decode(**named)
    buffer = torch.full((9, 2, 4), 77, dtype=torch.int32)
    ids = adapters.minimax_m3_index_decode(*batch, 4, *options, out=buffer.transpose(0, 1))
    assert ids.data_ptr() == buffer.data_ptr() and (buffer[6:] == 77).all()
    assert bits(ids) == bits(named["topk_idx"]) == bits(adapters.minimax_m3_index_decode(*batch, 4, *options))


def test_decode_scores_are_padded_to_16_columns_or_written_in_place():
    _, batch, options = decode_call()
    named = arguments("index_score_decode", length=900)
    dispatch.ops.index_score_decode(**named)
    new, given = (
        adapters.minimax_m3_index_decode_score(*batch, *options),
        torch.empty(6, 2, 8).transpose(0, 1),
    )
    assert adapters.minimax_m3_index_decode_score(*batch, *options, score_out=given) is given
    assert new.shape == (2, 6, 16) and bits(new[..., :7]) == bits(given[..., :7]) == bits(
        named["score"][..., :7]
    )


@pytest.mark.parametrize(("initial", "local"), FORCED)
@pytest.mark.parametrize("starts", [[0, 2, 4, 6], [0, 0, 5, 6], [0, 6, 6, 6]])
def test_prefill_forces_blocks_in_the_top_k_and_leaves_the_scores(initial, local, starts):
    starts, lengths = torch.tensor(starts, dtype=torch.int32), torch.tensor([770, 131, 1], dtype=torch.int32)
    named = arguments("index_select_prefill", length=900)
    named |= {"init_blocks": initial, "local_blocks": local, "max_query_len": 6}
    dispatch.ops.index_select_prefill(**named | {"cu_seqlens_q": starts, "seq_lens": lengths})
    prefix, cache = lengths - starts.diff(), (named["index_cache"], named["block_table"])
    score = adapters.minimax_m3_index_score(named["q_idx"], *cache, starts, lengths, prefix, 6, 900, 2)
    before = bits(score)
    assert bits(adapters.minimax_m3_index_topk(score, starts, prefix, 6, 4, initial, local)) == bits(
        named["topk_idx"]
    )
    assert bits(score) == before and (score[:, 0, 0] < 1e20).all()


@pytest.mark.parametrize("out", [torch.empty(2, 5, 4), torch.empty(2, 9, 8)])
def test_a_buffer_of_another_shape_is_refused(out):
    _, batch, options = decode_call()
    with pytest.raises(ValueError, match="out has shape"):
        adapters.minimax_m3_index_decode(*batch, 4, *options, out=out.int())


def test_norm_rope_takes_cache_and_ring_objects():
    want, named = arguments("indexer_norm_rope"), arguments("indexer_norm_rope")
    given = dict(named)
    step = SimpleNamespace(base=given.pop("decode_ring_base"))
    capacity = given.pop("decode_ring_capacity")
    given["decode_ring"] = SimpleNamespace(
        rows=named["decode_ring"], capacity=capacity, metadata=lambda: step
    )
    given["decode_cache"] = SimpleNamespace(mean=named["decode_cache"])
    assert bits([adapters.indexer_norm_rope(**given), named]) == bits(
        [dispatch.ops.indexer_norm_rope(**want), want]
    )
    plain = {name: value for name, value in named.items() if not name.startswith("decode")}
    assert bits(adapters.indexer_norm_rope(**plain)) == bits(dispatch.ops.indexer_norm_rope(**plain))


def test_summary_scores_feed_select_regions():
    named = arguments("summary_scores_decode")
    scores, metadata = adapters.decode_summary_scores(**named, num_sms=132)
    regions = adapters.select_regions(
        scores, metadata.current, 5, topk_lengths=metadata.topk_lengths, sort=False
    )
    assert bits(regions) == bits(dispatch.op("summary_select_prefill", **arguments("summary_select_prefill")))
