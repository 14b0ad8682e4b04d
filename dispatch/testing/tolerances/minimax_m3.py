"""Tolerances of the MiniMax-M3 ops."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from ...arguments import BF16, FP8, FP32, UINT8
from ...formats import bits
from ...ops.minimax_m3 import BLOCK_TOKENS, NVFP4_CODE_BYTES, NVFP4_PAGE_BYTES, block_count
from .._tolerance import Answer, tolerance
from .._trial import run_reference
from ..expectations import FP8_SUM_ERROR, FP32_SUM_ERROR, Exact, Scores, Selection

_ERROR = "2^-10 of the largest score for an FP8 query with an FP8 or NVFP4 cache, else 2e-5"


@tolerance("exact", "index_cache_insert")
def _insert(answer: Answer) -> dict[str, Exact]:
    keys, cache = answer.arguments.index_k, answer.after["index_cache"]
    slots = answer.arguments.slot_mapping[: len(keys)].long()
    distinct, counts = slots.unique(return_counts=True)
    spoilt = torch.cat([distinct[counts > 1], slots[keys.isnan().any(1)]])
    tokens = cache.new_zeros(len(cache) * BLOCK_TOKENS, dtype=torch.bool)
    tokens[spoilt[(spoilt >= 0) & (spoilt < len(tokens))]] = True
    free = tokens.view(-1, BLOCK_TOKENS, 1)
    if cache.dtype == UINT8:
        regions = NVFP4_CODE_BYTES, NVFP4_PAGE_BYTES - NVFP4_CODE_BYTES
        free = torch.cat([free.expand(-1, -1, size // BLOCK_TOKENS).flatten(1) for size in regions], 1)
        free = free.view(cache.shape)
    return {"index_cache": Exact(want=cache, free=free)}


@tolerance("exact", "index_topk_decode", "index_topk_prefill", overwritten=("topk_idx",))
def _topk(answer: Answer) -> dict[str, Exact]:
    return {}


@tolerance(_ERROR, "index_score_decode", "index_score_prefill", "index_score_push_cp", overwritten=("score",))
def _scores(answer: Answer) -> dict[str, Exact]:
    call, want, before = answer.arguments, answer.after["score"], answer.before["score"]
    cells = _Cells.of(call, want.shape[2])
    free = cells.out_of_range | (want.isnan() & cells.seen)
    scores = Scores(want=want, free=free, error=_error(call), untouched=~cells.seen)
    if not hasattr(call, "cu_seqlens_q"):
        return {"score": scores}
    return {"score": _PrefillScores(**vars(scores), optional=cells.held & ~cells.seen, before=before)}


@tolerance(
    f"the same ids, but for scores within {_ERROR}",
    "index_select_decode",
    "index_select_prefill",
    overwritten=("topk_idx",),
)
def _selection(answer: Answer) -> dict[str, Exact]:
    call, want = answer.arguments, answer.after["topk_idx"]

    def score() -> Tensor:
        scores = want.new_empty((*want.shape[:2], block_count(call.max_seq_len)), dtype=FP32)
        arguments = {name: value for name, value in vars(call).items() if name != "topk_idx"}
        op = "index_score_prefill" if hasattr(call, "cu_seqlens_q") else "index_score_decode"
        run_reference(op, score=scores, **arguments)
        cells = _Cells.of(call, scores.shape[2])
        return scores.masked_fill_(~cells.seen, -math.inf).masked_fill_(cells.out_of_range, math.nan)

    return {"topk_idx": Selection(want=want, score=score, error=_error(call))}


@dataclass(kw_only=True)
class _PrefillScores(Scores):
    optional: Tensor
    """These cells are either -inf or untouched."""
    before: Tensor

    def specified(self, got: Tensor) -> Tensor:
        skipped = self.optional & (bits(got) == bits(self.before))
        return super().specified(got.masked_fill(skipped, -math.inf))


@dataclass(frozen=True)
class _Cells:
    """Masks over `[rows, blocks]`."""

    seen: Tensor
    held: Tensor
    """The blocks of the row's request."""
    out_of_range: Tensor
    """Those whose page, or whose request's length, is out of range."""

    @staticmethod
    def of(call: SimpleNamespace, width: int) -> "_Cells":
        device, rows = call.q_idx.device, len(call.q_idx)
        row, block = torch.arange(rows, device=device), torch.arange(width, device=device)
        if hasattr(call, "cu_seqlens_q"):
            ends = call.cu_seqlens_q[1:].long().contiguous()
        else:
            ends = (torch.arange(rows // call.query_len, device=device) + 1) * call.query_len
        # One more request, of length 0, owns the padding rows.
        request, pad = torch.searchsorted(ends, row, right=True), torch.nn.functional.pad
        length = pad(call.seq_lens[: len(ends)].long(), (0, 1))[request, None]
        visible = length - (pad(ends, (0, 1), value=rows)[request] - row - 1)[:, None]
        table = call.block_table[: len(ends), : block_count(call.max_seq_len)]
        missing = torch.zeros((len(ends) + 1, width), dtype=torch.bool, device=device)
        missing[:-1, : table.shape[1]] = (table < 0) | (table >= len(call.index_cache))
        seen, held = block * BLOCK_TOKENS < visible, block * BLOCK_TOKENS < length
        return _Cells(seen, held, (missing[request] & seen) | (length < 0) | (length > call.max_seq_len))


def _error(call: SimpleNamespace) -> float:
    return FP8_SUM_ERROR if call.q_idx.dtype == FP8 and call.index_cache.dtype != BF16 else FP32_SUM_ERROR
