from typing import Any

import torch
from torch import Tensor

from dispatch.arguments import INT32
from dispatch.bench.workloads import ple as workloads
from dispatch.bench.workloads._tensors import even_starts, normal
from dispatch.bench.workloads.ple import CHANNELS, DILATION, TAPS, VOCABULARY
from dispatch.ops.ple import history_length

from . import Layer, Step


def layer(step: Step) -> Layer:
    hashing = workloads.ple_ngram_ids(step.decodes + 1, 1).args[2:]
    tokens, starts = torch.randint(VOCABULARY, (step.tokens,), dtype=INT32), step.starts()
    gate, slots = workloads.ple_gate(step.tokens).args, torch.randperm(step.decodes + 1, dtype=INT32) + 1
    state = normal(len(slots) + 1, history_length(TAPS, DILATION) + step.query_len - 1, CHANNELS).mT
    weights, rows = normal(CHANNELS, TAPS) / 8, torch.arange(step.tokens, dtype=INT32)
    mixed = step.decodes and step.chunk
    calls: list[tuple[Tensor, dict[str, Any]]] = []
    if step.decodes:
        speculation = {
            "mode": "spec",
            "query_start_loc": starts[:-1],
            "num_accepted_tokens": torch.randint(step.query_len, (step.decodes,), dtype=INT32) + 1,
            "spec_query_len": step.query_len,
            "token_indices": rows[: step.decode_tokens] if mixed else None,
        }
        calls.append((slots[:-1], speculation if step.query_len > 1 else {"mode": "decode"}))
    if step.chunk:
        prefill = {
            "mode": "prefill",
            "query_start_loc": even_starts(1, step.chunk),
            "has_initial_states": torch.ones(1, dtype=torch.bool),
            "token_indices": rows[step.decode_tokens :] if mixed else None,
        }
        calls.append((slots[-1:], prefill))

    def run(functions: Any) -> dict[str, Tensor]:
        ids = functions.ple_ngram_ids(tokens, starts, *hashing)
        gated, normed = functions.ple_gate(*gate)
        for indices, options in calls:
            functions.ple_conv(normed, gated, state, weights, indices, gate[2], dilation=DILATION, **options)
        return {"n-gram ids": ids, "output": gated, "state": state.mT}

    return run
