"""The reference needs under 1 GiB beyond its arguments and results, at 128K tokens and real widths."""

import inspect

import pytest
import torch

import dispatch
from dispatch._registry import find_op

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU's allocator, and its speed"
)

LENGTH = 2**17
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
BATCHES = {"decode": (32, 1), "prefill": (1, 8192)}
OPS = {
    "decode": ["index_score_decode", "index_select_decode", "summary_scores_decode", "paged_mqa_logits"],
    "prefill": [
        "index_score_prefill",
        "index_topk_prefill",
        "index_select_prefill",
        "summary_select_prefill",
        "topk_regions",
        "ple_gate_conv",
    ],
}


def makers(op, requests, query_len):
    """Functions that make each argument, so that only those which the op takes cost memory."""
    rows, regions = requests * query_len, LENGTH // 8

    def zeros(*shape, dtype=torch.float32):
        return lambda: torch.zeros(shape, dtype=dtype)

    def filled(count, value):
        return lambda: torch.full((count,), value)

    def starts():
        return torch.arange(requests + 1) * query_len

    return {
        "q_idx": zeros(rows, 4, 128, dtype=FP8),
        "index_cache": zeros(1, 128, 72, dtype=torch.uint8),
        "score": zeros(4, rows, LENGTH // 128),
        "topk_idx": zeros(4, rows, 16, dtype=torch.int32),
        "num_valid_pages": filled(rows, LENGTH // 128),
        **dict.fromkeys(["block_table", "block_tables"], zeros(requests, LENGTH // 16, dtype=torch.int32)),
        **dict.fromkeys(["cu_seqlens_q", "query_start_loc"], starts),
        "seq_lens": filled(requests, LENGTH),
        **dict.fromkeys(["query", "q"], zeros(rows, 4, 8, 256, dtype=FP8)),
        "weights": zeros(rows * 4, 8) if op == "paged_mqa_logits" else zeros(rows, 4, 8),
        "mean": zeros(1, 2, 256, dtype=torch.uint8),
        "kv_fused": zeros(1, 32, 1, 260, dtype=torch.uint8),
        "slots": filled(rows, 0),
        "scores": zeros(rows, regions),
        "current": filled(rows, regions),
        **dict.fromkeys(["key", "hidden"], zeros(rows, 10240, dtype=BF16)),
        "value": zeros(rows, 2560, dtype=BF16),
        **dict.fromkeys(["norm_key_w", "norm_query_w", "norm_conv_w"], zeros(10240)),
        "conv_state": zeros(2, 10240, 9),
        "conv_weights": zeros(10240, 4, dtype=BF16),
        "state_indices": filled(requests, 1),
        "has_initial_states": filled(requests, True),
        **dict.fromkeys(["query_len", "max_query_len"], query_len),
        "init_blocks": 0,
        "local_blocks": 1,
        "max_seq_len": LENGTH,
        "capacity": regions,
        "topk": 512,
        "row_groups": 4,
        "eps": 1e-6,
        "mode": "prefill",
        "dilation": 3,
    }


@pytest.mark.parametrize(("phase", "op"), [(phase, op) for phase, ops in OPS.items() for op in ops])
def test_the_reference_needs_under_1_gib(phase, op):
    known = makers(op, *BATCHES[phase])
    with torch.device("cuda"):
        names = [name for name in find_op(op).signature.parameters if name in known]
        arguments = {
            name: known[name]() if inspect.isfunction(known[name]) else known[name] for name in names
        }
    torch.cuda.reset_peak_memory_stats()
    with dispatch.use("reference"):
        result = dispatch.op(op, **arguments)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result  # It was held until now so that it is not counted.
    assert extra < 2**30, f"{extra / 2**20:.0f} MiB"
