"""One Qwen4Exp PLE layer, less its embedding table and projections."""

import torch

from ..ops.ple import history_length
from ._engine import MAX_SEQ_LEN, PROMPT_TOKENS, Engine

STREAMS, WIDTH = 4, 2560
CHANNELS = STREAMS * WIDTH
TAPS, DILATION = 4, 3
CONTEXT, HEADS_PER_NGRAM = 2, 8
VOCABULARY = 248_320
EOS = VOCABULARY - 1
HASH_ROWS = 20_000_003


def serve_ple(engine: Engine) -> None:
    """An engine would call either the gate and the convolution, or the fused op. Here each has a state."""
    call, device, requests = engine.call, engine.device, len(PROMPT_TOKENS)
    text = engine.draw.integers(0, EOS, requests, CONTEXT + MAX_SEQ_LEN).to(device)
    text[:, :CONTEXT] = EOS
    multipliers = engine.draw.integers(2**40, 2**44, CONTEXT + 1).to(device) | 1
    sizes = torch.full((CONTEXT * HEADS_PER_NGRAM,), HASH_ROWS, device=device)
    hashing = multipliers, sizes, sizes.cumsum(0) - sizes, EOS, HEADS_PER_NGRAM
    norms, taps = engine.normal(3, CHANNELS, scale=0.1), engine.normal(CHANNELS, TAPS, scale=0.5)
    state, fused_state = engine.normal(2, requests + 1, history_length(TAPS, DILATION), CHANNELS).mT
    slots = engine.draw.permutation(requests).to(device) + 1  # Slot 0 is the null slot.

    for step in engine.steps():
        earlier = step.seq_lens - step.starts.diff()
        context = text.gather(1, earlier[:, None] + torch.arange(CONTEXT, device=device))
        call("ple_ngram_ids", text[step.requests, CONTEXT + step.positions], step.starts, context, *hashing)

        key, value = engine.normal(step.tokens, CHANNELS + WIDTH).split([CHANNELS, WIDTH], 1)
        hidden = engine.normal(step.tokens, CHANNELS)
        batch = {"mode": step.phase, "dilation": DILATION}
        if step.phase == "prefill":
            batch |= {"query_start_loc": step.starts, "has_initial_states": earlier > 0}
        gated, normed = call("ple_gate", key, value, hidden, *norms, 1e-6)
        call("ple_conv", normed, gated, state, taps, slots, hidden, **batch)
        call("ple_gate_conv", key, value, hidden, *norms, 1e-6, fused_state, taps, slots, **batch)
