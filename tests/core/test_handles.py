"""An op that takes a handle is checked like any other, and stays out of compiled graphs."""

import pytest
import torch
from small_calls import arguments, bits

import dispatch
from dispatch.testing.virtual_ranks import VirtualRanks

OP = "index_score_push_cp"


@pytest.mark.parametrize(
    ("handle", "message"),
    [
        (None, "handle has type NoneType, but must be a ContextParallel"),
        (VirtualRanks(3), "q_idx has 2 heads"),
    ],
)
def test_a_bad_handle_is_refused(handle, message):
    named = arguments("index_score_decode")
    with pytest.raises(ValueError, match=f"^{OP}: {message}"):
        dispatch.op(OP, **named, handle=handle)
    assert bits(named) == bits(arguments("index_score_decode"))


def test_compiled_code_runs_the_op_between_two_graphs(fresh_compiler):
    graphs, handle = [], VirtualRanks(2)

    def step(named):
        named["score"].mul_(2)
        dispatch.op(OP, **named, handle=handle)
        return named["score"] + 1

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    with dispatch.registered(dispatch.Backend("stub", 1000, {OP: lambda q, cache, score, *_: score.neg_()})):
        named = arguments("index_score_decode")
        want = 1 - 2 * named["score"]
        assert torch.equal(compiled(named), want)
    assert len(graphs) == 2
