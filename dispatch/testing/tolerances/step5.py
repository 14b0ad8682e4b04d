"""Tolerances of the Step5 ops."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...arguments import BF16, FP8
from ...ops.step5 import REGION_TOKENS
from .._tolerance import Answer, tolerance
from .._trial import run_reference
from ..expectations import FP8_SUM_ERROR, FP32_SUM_ERROR, Exact, Rounded, Scores, Selection


@tolerance("rounded; the head weights and the padding heads are exact", "indexer_norm_rope")
def _norm_rope(answer: Answer) -> dict[str, Exact]:
    call, q = answer.arguments, answer.after["result[0]"]
    real_heads = torch.arange(q.shape[2], device=q.device) < call.weights.shape[1] // call.num_groups
    expectations: dict[str, Exact] = {
        "result[0]": Rounded(want=q, dtype=FP8, computed=real_heads),
        "result[1]": Rounded(want=answer.after["result[1]"], dtype=call.query.dtype),
    }
    if call.decode_cache is not None:
        for name, dtype in ("decode_cache", FP8), ("decode_ring", BF16):
            expectations[name] = Rounded(
                want=answer.after[name], dtype=dtype, computed=answer.changed_rows(name)
            )
    return expectations


@tolerance("rounded; the ring is exact", "summary_update")
def _update(answer: Answer) -> dict[str, Exact]:
    return {"mean": Rounded(want=answer.after["mean"], dtype=FP8, computed=answer.changed_rows("mean"))}


@tolerance("2e-5 of the largest score; the metadata is exact", "summary_scores_decode")
def _scores(answer: Answer) -> dict[str, Exact]:
    want, lengths = answer.after["result[0]"], answer.after["result[1].lengths"]
    free = (_columns(want) >= lengths[:, None]) | want.isnan()
    return {"result[0]": Scores(want=want, free=free, error=FP32_SUM_ERROR)}


@tolerance("2e-5 of the largest score, or 2^-10 for heads of width 128", "paged_mqa_logits")
def _logits(answer: Answer) -> dict[str, Exact]:
    call, want = answer.arguments, answer.after["result"]
    requests, rows, _, width = call.q.shape
    table = call.block_tables[:requests]
    missing = torch.nn.functional.pad((table < 0) | (table >= len(call.kv_fused)), (0, 1))
    column = (_columns(want) // call.kv_fused.shape[1]).clamp(max=table.shape[1])
    free = want.isnan() | (missing[:, column].repeat_interleave(rows, 0) & (want != -math.inf))
    return {"result": Scores(want=want, free=free, error=FP8_SUM_ERROR if width == 128 else FP32_SUM_ERROR)}


@tolerance("exact, in any order if sort=False", "topk_regions")
def _topk(answer: Answer) -> dict[str, Exact]:
    call, want = answer.arguments, answer.after["result"]
    current = call.current[: len(want), None]
    undecided = (call.scores.isnan() & (_columns(call.scores) < current)).any(1, keepdim=True)
    return {"result": _Regions(want=want, ordered=call.sort, undecided=undecided, current=current)}


@tolerance("the same ids, but for scores within 2e-5 of the largest", "summary_select_prefill")
def _selection(answer: Answer) -> dict[str, Exact]:
    call, want = answer.arguments, answer.after["result"]

    def score() -> Tensor:
        tokens, groups = call.query.shape[:2]
        starts = call.query_start_loc.clamp(0, tokens).tolist()
        longest = max(call.seq_lens[: len(starts) - 1].tolist(), default=0)
        width = max(1, min(call.capacity, longest // REGION_TOKENS))
        scores = call.weights.new_full((tokens * groups, width), -math.inf)
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            if start < end:
                rows, one = slice(start, end), slice(request, request + 1)
                slots = call.seq_lens.new_zeros(end - start)
                inputs = call.query[rows], call.weights[rows], call.mean, call.block_table[one], slots
                scores[start * groups : end * groups], _ = run_reference(
                    "summary_scores_decode",
                    *inputs,
                    call.seq_lens[one],
                    width,
                    row_groups=groups,
                    query_len=end - start,
                )
        return scores.masked_fill_(_columns(scores) >= want[:, -1:], -math.inf)

    return {"result": Selection(want=want, score=score, error=FP32_SUM_ERROR, ascending_ids=True)}


@dataclass(kw_only=True)
class _Regions(Exact):
    ordered: bool
    undecided: Tensor
    """Rows with a NaN candidate. Their entries need only lie within [-1, current]."""
    current: Tensor

    def specified(self, got: Tensor) -> Tensor:
        if not self.ordered:
            chosen = got[:, :-1]
            # The padding stays on the left: only the chosen entries may move.
            chosen = torch.where((chosen < 0) == (self.want[:, :-1] < 0), chosen.sort().values, -2)
            got = torch.cat([chosen.where(~self.undecided, got[:, :-1]), got[:, -1:]], 1)
        return got.masked_fill(self.undecided & (got >= -1) & (got <= self.current), 0)


def _columns(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device)
