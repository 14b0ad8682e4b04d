from typing import Any

import torch
from torch import Tensor

from dispatch.arguments import FP8, INT32
from dispatch.bench.workloads._tensors import even_starts, normal, shuffled_pages
from dispatch.bench.workloads.minimax_m3 import FORCED_BLOCKS, TOPK
from dispatch.ops.minimax_m3 import BLOCK_TOKENS, KEY_WIDTH

from . import Layer, Step

HEADS = 4


def layer(step: Step) -> Layer:
    table, _, pages = shuffled_pages(step.decodes + 1, step.context, BLOCK_TOKENS)
    cache, q = (
        normal(pages, BLOCK_TOKENS, KEY_WIDTH, dtype=FP8),
        normal(step.tokens, HEADS, KEY_WIDTH, dtype=FP8),
    )
    lengths, split = step.lengths(), step.decode_tokens
    decode = q[:split], cache, table[:-1], lengths[:-1], step.context, TOPK, *FORCED_BLOCKS, HEADS
    starts, prefix = even_starts(1, step.chunk), lengths[-1:] - step.chunk
    prefill = q[split:], cache, table[-1:], starts, lengths[-1:], prefix, step.chunk, step.context, HEADS
    ids = torch.zeros(step.tokens + 8, HEADS, TOPK, dtype=INT32).transpose(0, 1)

    def run(functions: Any) -> dict[str, Tensor]:
        if step.decodes:
            functions.minimax_m3_index_decode(*decode, step.query_len, step.query_len, out=ids)
        if step.chunk:
            score = functions.minimax_m3_index_score(*prefill)
            functions.minimax_m3_index_topk(
                score, starts, prefix, step.chunk, TOPK, *FORCED_BLOCKS, out=ids[:, split:]
            )
        return {"selected blocks": ids}

    return run
