"""A small, valid call of every op, with its arguments by name, for any number of requests."""

import inspect

import torch
from torch.utils import _pytree as pytree

import dispatch

FP8, BF16, INT32 = torch.float8_e4m3fn, torch.bfloat16, torch.int32
FAMILIES = {f"dispatch.ops.{family}" for family in ("minimax_m3", "step5", "ple")}
OPS = [
    name
    for name in dispatch.ops.__all__
    if name.islower() and getattr(dispatch.ops, name).__module__ in FAMILIES
]
"""Every op that needs no process group."""
QUERY_LEN = 2


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def arguments(op, requests=3, length=300):
    """Each request has two new tokens."""
    torch.manual_seed(0)
    family = {"minimax_m3": _minimax_m3, "step5": _step5, "ple": _ple}
    function = getattr(dispatch.ops, op)
    known = family[function.__module__.rpartition(".")[2]](op, requests, requests * QUERY_LEN, length)
    return {name: known[name] for name in inspect.signature(function).parameters if name in known}


def on_gpu(op, *sizes):
    with torch.device("cuda"):
        return arguments(op, *sizes)


def specified(op, result, arguments):
    """A call's result and arguments, with zeros in the cells that may hold anything."""
    if op == "summary_scores_decode":
        scores, metadata = result
        valid = torch.arange(scores.shape[1], device=scores.device) < metadata.lengths[:, None]
        result = scores.where(valid, 0), metadata
    return result, arguments


def tensors(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def bits(tree):
    """A comparable copy of every tensor in `tree`."""
    leaves = [leaf.detach() for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    dense = [leaf.new_empty(leaf.numel()).copy_(leaf.flatten()) for leaf in leaves if not leaf.is_meta]
    return [leaf.shape for leaf in leaves], [leaf.view(torch.uint8).cpu().numpy().tobytes() for leaf in dense]


def outcome(call, arguments):
    """The bits of a call's result, and of its arguments afterwards."""
    return bits([call(**arguments), arguments])


def _paging(requests, length, page_tokens):
    columns = -(-length // page_tokens)
    table = torch.randperm(requests * columns, dtype=INT32).view(requests, columns)
    return table, length - 9 * torch.arange(requests, dtype=INT32), requests * columns + 1


def _starts(requests):
    return torch.arange(requests + 1, dtype=INT32) * QUERY_LEN


def _minimax_m3(op, requests, tokens, length):
    table, lengths, pages = _paging(requests, length, 128)
    return {
        "index_k": normal(tokens, 128),
        "slot_mapping": torch.arange(tokens) * 37,
        "q_idx": normal(tokens, 2, 128, dtype=FP8),
        "index_cache": torch.randint(0x70, (pages, 128, 72), dtype=torch.uint8),
        "score": torch.randn(2, tokens, table.shape[1]),
        "topk_idx": torch.full((2, tokens, 4), 99, dtype=INT32),
        "block_table": table,
        "cu_seqlens_q": _starts(requests),
        "seq_lens": lengths,
        "num_valid_pages": torch.full((tokens,), 2, dtype=INT32),
        "init_blocks": 0,
        "local_blocks": 1,
        "query_len": QUERY_LEN,
        "max_query_len": QUERY_LEN,
        "max_seq_len": length,
    }


def _step5(op, requests, tokens, length):
    table, lengths, pages = _paging(requests, length, 16)
    mean, ring = normal(pages, 2, 256, dtype=FP8).view(torch.uint8), normal(requests * 12 + 12, 512)
    shared = {
        "mean": mean,
        "block_table": table,
        "seq_lens": lengths,
        "query_start_loc": _starts(requests),
        "slots": torch.arange(tokens) * 8 + 7,
        "topk": 5,
    }
    if op == "indexer_norm_rope":
        return {
            "query": normal(tokens, 2 * 4 * 256),
            "key": normal(tokens, 256),
            "weights": normal(tokens, 2 * 4),
            **{name: normal(256) for name in ("q_weight", "k_weight", "k_bias")},
            "cos_sin_cache": normal(length, 32),
            "positions": torch.arange(tokens) + 6,
            "eps": 1e-5,
            "zero_centered": True,
            "num_groups": 2,
            "decode_cache": mean,
            "decode_ring": ring,
            "decode_z": normal(requests, 256),
            "decode_slots": torch.arange(requests) * 17 + 6,
            "decode_ring_base": torch.arange(requests) * 12,
            "decode_ring_capacity": 12,
        }
    if op == "summary_update":
        return shared | {
            "key": normal(tokens, 1, 256),
            "z": normal(tokens, 1, 256),
            "seq_lens": torch.full((requests,), length // 8 * 8, dtype=INT32),
            "ring_base": torch.arange(tokens) // QUERY_LEN * 12,
            "ring": ring,
            "capacity": 12,
        }
    if op == "paged_mqa_logits":
        keys, scales = normal(pages, 16 * 128, dtype=FP8), torch.rand(pages, 16)
        fused = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1)
        return shared | {
            "q": normal(requests, QUERY_LEN, 4, 128, dtype=FP8),
            "kv_fused": fused.view(pages, 16, 1, 132),
            "weights": torch.rand(tokens, 4),
            "block_tables": table,
            "max_seq_len": length,
        }
    return shared | {
        "query": normal(tokens, 2, 8, 256, dtype=FP8),
        "weights": torch.rand(tokens, 2, 8),
        "capacity": length // 8 + 1,
        "row_groups": 2,
        "query_len": QUERY_LEN,
        "scores": torch.randn(tokens, length // 8),
        "current": length // 8 - 1 - torch.arange(tokens),
    }


def _ple(op, requests, tokens, length):
    rows = ("key", "hidden", "inputs", "residual", "outer_residual", "normed_output")
    return {
        "input_ids": torch.randint(1000, (tokens,), dtype=INT32),
        "query_start_loc": _starts(requests),
        "ngram_context": torch.randint(1000, (requests, 2), dtype=INT32),
        "layer_multipliers": torch.tensor([3, 5, 7]),
        "ngram_heads_vocab_sizes": torch.tensor([11, 13, 17, 19]),
        "ngram_heads_offsets": torch.tensor([0, 11, 24, 41]),
        "eos_token_id": 7,
        "heads_per_ngram": 2,
        **{name: normal(tokens, 20) for name in rows},
        "value": normal(tokens, 10),
        **{name: normal(20) for name in ("norm_key_w", "norm_query_w", "norm_conv_w")},
        "eps": 1e-6,
        "conv_state": normal(requests + 2, 7, 20).mT,
        "conv_weights": normal(20, 4),
        "state_indices": torch.arange(requests, dtype=INT32) + 1,
        "mode": "spec",
        "dilation": 2,
        "num_accepted_tokens": torch.ones(requests, dtype=INT32),
        "spec_query_len": QUERY_LEN,
    }
