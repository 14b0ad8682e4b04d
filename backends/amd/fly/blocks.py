"""What the scorer and the top-k agree on: the tokens and blocks that a decode row sees."""

import flydsl.expr as fx

from dispatch.arguments import INT32_MAX
from dispatch.ops.minimax_m3 import BLOCK_TOKENS

from .memory import View, greatest, load_clamped


def quotient(dividend: fx.Int32, divisor: fx.Int32 | int) -> fx.Int32:
    """Of numbers that are not negative, for which an unsigned division is the shorter code."""
    return fx.Int32(fx.Uint32(dividend) // fx.Uint32(divisor))


def block_count(tokens: fx.Int32) -> fx.Int32:
    return quotient(tokens + (BLOCK_TOKENS - 1), BLOCK_TOKENS)


def request_length(seq_lens: View, request: fx.Int32) -> fx.Int32:
    return load_clamped(seq_lens, INT32_MAX, request)


def visible_tokens(length: fx.Int32, token: fx.Int32, query_len: fx.Int32) -> fx.Int32:
    """For the request's query token of this number."""
    return greatest(length - (query_len - 1 - token), 0)
