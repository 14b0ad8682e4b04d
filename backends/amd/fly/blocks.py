"""What the scorer and the top-k agree on: the tokens and blocks that a decode row sees."""

import flydsl.expr as fx

from dispatch.arguments import INT32_MAX
from dispatch.ops.minimax_m3 import BLOCK_TOKENS

from .integers import greatest, quotient
from .memory import View, load_clamped


def block_count(tokens: fx.Int32) -> fx.Int32:
    return quotient(tokens + (BLOCK_TOKENS - 1), BLOCK_TOKENS)


def request_length(seq_lens: View, request: fx.Int32) -> fx.Int32:
    return load_clamped(seq_lens, INT32_MAX, request)


def visible_tokens(length: fx.Int32, token: fx.Int32, query_len: fx.Int32) -> fx.Int32:
    """For the request's query token of this number."""
    return greatest(length - (query_len - 1 - token), 0)
