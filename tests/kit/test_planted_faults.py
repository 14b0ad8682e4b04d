"""Backends with one fault each. The kit must catch every one, and say what is wrong."""

import functools
import itertools
import re
from unittest import mock

import pytest
import torch
from dispatch_backends.reference import minimax_m3, ple, step5

import dispatch
from dispatch._registry import find_backend
from dispatch.formats import bits
from dispatch.testing import Size, cases_of, cells, check_case, targets
from tests.kit.minimax_m3_loops import MinimaxM3
from tests.kit.step5_loops import Step5


class NoCausalMask(MinimaxM3):
    def visible_keys(self, position, length):
        return length


class UnmaskedTail(MinimaxM3):
    def visible_keys(self, position, length):
        return position + 1 + (128 if position + 1 == length else 0)


class LowerBlockWinsTies(MinimaxM3):
    def rank(self, score, block):
        return super().rank(score, -block)


class SubnormalsFlushed(MinimaxM3):
    def rank(self, score, block):
        return super().rank(0.0 if abs(score) < 2**-126 else score, block)


class KeysNotRounded(MinimaxM3):
    def round_keys(self, products):
        return products.clip(-448, 448)


class HigherRegionWinsTies(Step5):
    def rank(self, score, region):
        return score, region


class PoolNotRounded(Step5):
    def round_pooled(self, pooled):
        return pooled


def writes_one_past_the_end(score, topk_idx, **settings):
    minimax_m3.index_topk_prefill(score, topk_idx, **settings)
    last = sum((size - 1) * stride for size, stride in zip(topk_idx.shape, topk_idx.stride(), strict=True))
    topk_idx.as_strided((), (), topk_idx.storage_offset() + last + 1).fill_(-1)


def assumes_a_contiguous_output(score, topk_idx, **settings):
    packed = topk_idx.as_strided(topk_idx.shape, torch.empty(topk_idx.shape).stride())
    minimax_m3.index_topk_prefill(score, packed, **settings)


def spoils_its_input(score, topk_idx, **settings):
    minimax_m3.index_topk_prefill(score, topk_idx, **settings)
    score.nan_to_num_()


def clamps_slots(index_k, index_cache, slot_mapping):
    minimax_m3.index_cache_insert(index_k, index_cache, slot_mapping.clamp(max=len(index_cache) * 128 - 1))


def clears_its_output(q_idx, index_cache, score, *batch):
    minimax_m3.index_score_decode(q_idx, index_cache, score.fill_(-torch.inf), *batch)


def moves_a_last_bit(when):
    def score_decode(q_idx, index_cache, score, *batch):
        minimax_m3.index_score_decode(q_idx, index_cache, score, *batch)
        score.view(torch.int32)[0, 0, 0] ^= when()

    return score_decode


def keeps_the_old_conv_state(inputs, residual, conv_state, *rest, **settings):
    ple.ple_conv(inputs, residual, conv_state.clone(), *rest, **settings)


def keeps_the_old_ring(*arguments):
    *before, ring, capacity = arguments
    step5.summary_update(*before, ring.clone(), capacity)


def gate_not_rounded(*arguments, out):
    with mock.patch.object(ple, "rounded", lambda values, dtype: values):
        ple.ple_gate(*arguments, out=out)


def runs_on_the_default_stream(*arguments):
    with torch.cuda.stream(torch.cuda.default_stream()):
        minimax_m3.index_cache_insert(*arguments)


def remembers_the_slots(index_k, index_cache, slot_mapping, remembered):
    if not torch.cuda.is_current_stream_capturing():
        remembered[:] = [slot_mapping.clone()]
    minimax_m3.index_cache_insert(index_k, index_cache, *remembered)


FAULTS = {
    "missing causal mask in decode": ("index_score_decode", NoCausalMask, r"score\[\d+, \d+, \d+\] is"),
    "missing causal mask in prefill": ("index_score_prefill", NoCausalMask, r"score\["),
    "missing causal mask in a fused select": ("index_select_prefill", NoCausalMask, r"topk_idx\["),
    "unmasked tail": ("index_score_decode", UnmaskedTail, r"score\["),
    "wrong tie order": ("index_topk_decode", LowerBlockWinsTies, r"topk_idx\["),
    "wrong tie order in a fused select": ("index_select_decode", LowerBlockWinsTies, r"topk_idx\["),
    "wrong tie order of regions": ("topk_regions", HigherRegionWinsTies, r"result\["),
    "subnormal scores flushed": ("index_topk_prefill", SubnormalsFlushed, r"topk_idx\["),
    "write one past the end": ("index_topk_prefill", writes_one_past_the_end, "outside the output topk_idx"),
    "output assumed contiguous": ("index_topk_prefill", assumes_a_contiguous_output, "topk_idx"),
    "input written": ("index_topk_prefill", spoils_its_input, "the input score was written"),
    "slot clamped": ("index_cache_insert", clamps_slots, r"index_cache\["),
    "untouched cells written": ("index_score_decode", clears_its_output, "is -inf, but should be nan"),
    "convolution state not updated": ("ple_conv", keeps_the_old_conv_state, r"conv_state\["),
    "ring not updated": ("summary_update", keeps_the_old_ring, r"ring\["),
    "NVFP4 keys not rounded": ("index_score_decode", KeysNotRounded, r"score\["),
    "pooled keys not rounded": ("summary_update", PoolNotRounded, r"mean\["),
    "gate not rounded": ("ple_gate", gate_not_rounded, r"result\["),
    "unsteady bits": ("index_score_decode", moves_a_last_bit(itertools.cycle([0, 1, 2]).__next__), "moved"),
    "autocast leaks in": (
        "index_score_decode",
        moves_a_last_bit(lambda: int(torch.is_autocast_enabled("cpu"))),
        "under autocast",
    ),
}


def first_failure(op, fault, device):
    """A class of loops gets only the cases that its faultless parent passes."""
    is_loops = isinstance(fault, type)
    backend = fault.backend() if is_loops else dispatch.Backend("faulty", -1, {op: fault})
    with dispatch.registered(backend):
        [target, *_], _ = targets([backend.name], [op], [device])
        for cell in cells(target, size=Size.SMALL if is_loops else Size.MEDIUM):
            if (cell.case.in_range or not is_loops) and (outcome := cell.run()).status == "failed":
                return outcome.message
    pytest.fail("no case catches it")


@pytest.mark.parametrize(("op", "fault", "message"), FAULTS.values(), ids=FAULTS)
def test_the_fault_is_caught(op, fault, message):
    assert re.search(message, first_failure(op, fault, "cpu"))


def with_32_bit_offsets(op):
    """As with a buffer instruction, a load from 2³¹ elements on gives zeros, and a store there is lost."""

    def run(*args, **kwargs):
        far = []
        for tensor in [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]:
            for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
                if (size - 1) * stride >= 2**31:
                    cells = bits(tensor).select(axis, -1)
                    far.append((cells, cells.clone()))
                    cells.zero_()
        find_backend("reference").implementations(op)[0].imported().run(*args, **kwargs)
        for cells, saved in far:
            cells.copy_(saved)

    return run


FAR_CASES = [
    case
    for op in find_backend("reference").ops
    for case in cases_of(op)
    if "far" in case.name.split("-") and case.layouts and case.size < Size.PRODUCTION
]


@pytest.mark.parametrize("case", FAR_CASES, ids=lambda case: f"{case.op}-{case.name}")
def test_each_far_case_catches_a_32_bit_offset(case):
    faulty = dispatch.Backend("faulty", -1, {case.op: with_32_bit_offsets(case.op)})
    with dispatch.registered(faulty), pytest.raises(AssertionError, match="but should be"):
        check_case(case, "faulty")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "fault",
    [runs_on_the_default_stream, functools.partial(remembers_the_slots, remembered=[])],
    ids=["stream", "stale"],
)
def test_a_fault_that_needs_a_gpu_is_caught(fault):
    assert re.search("stream|graph|captur", first_failure("index_cache_insert", fault, "cuda"))
