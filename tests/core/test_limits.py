"""A size at a limit works, and one past it gets a clear error."""

import pytest
import torch
from small_calls import OPS, arguments, normal, tensors

import dispatch
from dispatch._registry import find_op
from dispatch.arguments import MAX_SIZE
from dispatch.testing import compare_call

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def resized(op, changes):
    """Arguments that take no memory. A tuple is a tensor's new shape, in which None keeps a size."""
    with torch.device("meta"):
        named = arguments(op)
    for names, change in changes.items():
        for name in set(names.split()) & set(named):
            if isinstance(change, tuple):
                old = named[name]
                shape = [size or kept for size, kept in zip(change, old.shape, strict=True)]
                named[name] = old.new_empty(shape)
            else:
                named[name] = change
    return named


def heads(count, tokens=6):
    return {"q_idx": (tokens, count, None), "score topk_idx": (count, tokens, None)}


def streams(rows, count, width):
    return {
        "key hidden inputs residual outer_residual normed_output": (rows, count * width),
        "value": (rows, width),
        "norm_key_w norm_query_w norm_conv_w": (count * width,),
        "conv_state": (None, count * width, 200),
        "conv_weights": (count * width, None),
    }


def ngrams(context, each):
    return {
        "ngram_context": (None, context),
        "layer_multipliers": (context + 1,),
        "ngram_heads_vocab_sizes ngram_heads_offsets": (context * each,),
        "heads_per_ngram": each,
    }


def groups(tokens, count):
    return {
        "query": (tokens, count, None, None),
        "weights": (tokens, count, None),
        "slots seq_lens": (tokens,),
        "block_table": (tokens, None),
        "row_groups": count,
    }


TOO_LARGE = [
    ("index_topk_decode index_topk_prefill index_select_decode index_select_prefill", "H", heads(65536)),
    ("index_score_decode", "H * query_len", heads(32 * 65535 + 1)),
    ("index_score_prefill index_select_prefill", "T * H", heads(2**10, 2**20 + 1)),
    ("summary_scores_decode summary_select_prefill", "T * G", groups(2**20 + 2, 2**10)),
    ("summary_scores_decode summary_select_prefill", "capacity", {"capacity": MAX_SIZE + 1}),
    ("paged_mqa_logits", "max_seq_len", {"max_seq_len": MAX_SIZE + 1}),
    ("paged_mqa_logits", "B * N", {"q": (3, 2**29, None, None)}),
    ("paged_mqa_logits", "S * (D + 4)", {"kv_fused": (None, 2**23, None, None)}),
    (
        "summary_update summary_scores_decode summary_select_prefill indexer_norm_rope",
        "a page's size",
        {"mean decode_cache": (None, 2**22, None)},
    ),
    ("summary_select_prefill", "4 * starts", {"query_start_loc": (2**28,), "block_table": (2**28, None)}),
    ("indexer_norm_rope", "T * (width // 256)", {"query": (2**27 + 1, None)}),
    ("topk_regions", "shape[1]", {"scores": (None, MAX_SIZE + 1)}),
    ("ple_ngram_ids", "input_ids.numel()", {"input_ids": (MAX_SIZE + 1,)}),
    ("ple_ngram_ids", "n", ngrams(65, 1)),
    ("ple_ngram_ids", "n * heads_per_ngram", ngrams(2, 2049)),
    ("ple_gate ple_gate_conv", "H", streams(6, 1, 2**16 + 1)),
    ("ple_gate ple_gate_conv", "rows * C // H", streams(2**20 + 1, 2**10, 1)),
    ("ple_conv ple_gate_conv", "(mode == 'spec')", streams(6, 2, 10) | {"dilation": 43}),
    ("ple_conv ple_gate_conv", "(mode == 'spec')", streams(6, 2, 10) | {"spec_query_len": 124}),
    ("ple_conv ple_gate_conv", "C * K", streams(6, 2**19, 2**10)),
    ("ple_conv", "(C // 128 + 1)", streams(2**24, 4, 2560)),
    ("ple_gate_conv", "(C // 128 + C // H)", streams(2**24, 4, 2560)),
]


@pytest.mark.parametrize(
    ("op", "size", "changes"), [(op, size, changes) for ops, size, changes in TOO_LARGE for op in ops.split()]
)
def test_a_size_past_a_limit_is_named(op, size, changes):
    with pytest.raises(ValueError, match=rf"^{op}: .* but must be (at most|from \d to) \d+$") as refusal:
        dispatch.op(op, **resized(op, changes))
    assert f"{size} is " in str(refusal.value)


@pytest.mark.parametrize("op", OPS)
def test_no_axis_that_a_kernel_counts_can_overflow(op):
    named = resized(op, {})
    for parameter in [p for p in find_op(op).parameters if p.name in tensors(named)]:
        for axis, size in enumerate(parameter.layout.shape.split(", ")):
            shape = tuple(2**31 if each == axis else None for each in range(named[parameter.name].ndim))
            if size != "..." and not size.startswith(">="):
                with pytest.raises(ValueError, match=f"^{op}: .*{parameter.name}"):
                    dispatch.op(op, **resized(op, {parameter.name: shape}))


def filled(op, changes):
    """`resized`, on the default device. Floats are drawn anew, and integers repeat the small call's."""
    named = resized(op, changes)
    for name, small in tensors(arguments(op)).items():
        shape = named[name].shape
        if small.is_floating_point():
            named[name] = normal(*shape, dtype=small.dtype)
        else:
            named[name] = small.flatten()[torch.arange(shape.numel()) % small.numel()].view(shape)
    return named


AT_THE_LIMIT = [
    ("index_select_decode", heads(65535)),
    ("index_select_prefill", heads(65535)),
    ("summary_scores_decode", groups(6, 2**14)),
    ("summary_select_prefill", groups(6, 2**14)),
    ("ple_ngram_ids", ngrams(64, 64)),
    ("ple_gate", streams(200, 1, 2**16)),
    ("ple_conv", streams(6, 1, 128) | {"dilation": 42, "spec_query_len": 3}),
]


@needs_gpu
@pytest.mark.parametrize(("op", "changes"), AT_THE_LIMIT, ids=[op for op, _ in AT_THE_LIMIT])
def test_the_most_heads_groups_and_channels_work(op, changes):
    with torch.device("cuda"):
        named = filled(op, changes)
    compare_call(op, (), named).require()


@needs_gpu
def test_the_longest_row_is_filled_and_searched():
    with torch.device("cuda"):
        named = arguments("paged_mqa_logits", 1)
        short = dispatch.op("paged_mqa_logits", **named)
        scores = dispatch.op("paged_mqa_logits", **named | {"max_seq_len": MAX_SIZE})
        assert torch.equal(scores[:, : short.shape[1]], short)
        assert scores[:, short.shape[1] :].amax() == -torch.inf
        scores[:, -1] = scores[:, 7] = 1e30
        regions = dispatch.op("topk_regions", scores, torch.full((2,), MAX_SIZE), 2)
    assert regions.tolist() == [[7, MAX_SIZE - 1, MAX_SIZE]] * 2
