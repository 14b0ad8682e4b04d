"""A small serving loop through one layer of each model family, at the model's widths.

The weights and activations are random. Each family's module shows the calls that an engine makes.
"""

from ._engine import CACHED_TOKENS, DECODE_STEPS, PROMPT_TOKENS, Engine, Record
from .minimax_m3 import serve_minimax_m3
from .ple import serve_ple
from .step5 import serve_step5

FAMILIES = {
    "MiniMax-M3 indexer: 4 heads of 128, NVFP4 cache, best 16 blocks": serve_minimax_m3,
    "Step5 indexer: 16 heads of 256, FP8 summaries, best 512 regions": serve_step5,
    "Qwen4Exp PLE: 4 streams of 2560, 4 taps, dilation 3": serve_ple,
}

__all__ = ["CACHED_TOKENS", "DECODE_STEPS", "FAMILIES", "PROMPT_TOKENS", "Engine", "Record"]
