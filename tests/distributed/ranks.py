"""What each process of a context-parallel test does."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dispatch
from dispatch.testing import Draw
from dispatch.testing.cases.index_score import decode

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
MAX_SEQ_LEN = 2600
SHORT_TIMEOUT = 4


def join(store, rank, ranks):
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timedelta(minutes=2)
    )


def make_handle(device="cpu", group=None, **terms):
    terms = {"heads": 1, "max_tokens": 20, "max_seq_len": MAX_SEQ_LEN} | terms
    return dispatch.ContextParallel(group, device=device, **terms)


def draw_step(seed, heads, device="cpu", **settings):
    """The same call on every rank, but for the heads that it holds."""
    generator = torch.Generator().manual_seed(seed)
    requests = seed % 6
    lengths = torch.randint(MAX_SEQ_LEN, (requests,), generator=generator)
    lengths[torch.rand(requests, generator=generator) < 0.25] = 0
    settings = {
        "lengths": lengths.tolist(),
        "query_len": 1 + seed % 4,
        "forced": (seed % 2, seed % 3),
    } | settings
    call = decode(Draw(seed), heads=heads * dist.get_world_size(), **settings)
    own = slice(dist.get_rank() * heads, (dist.get_rank() + 1) * heads)
    call |= {"q_idx": call["q_idx"][:, own], "score": torch.full_like(call["score"][own], -7.0)}
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in call.items()}


def assert_scores_of_one_device(call):
    expected = torch.full_like(call["score"], -7.0)
    dispatch.ops.index_score_decode(**call | {"score": expected})
    torch.testing.assert_close(call["score"], expected, rtol=0, atol=0)


def many_steps(device="cpu", push=None, steps=12):
    """Calls follow each other with no other wait, and a different rank lags each time."""
    for heads, cache, query in (1, "nvfp4", "fp8"), (2, "fp8", "fp8"), (1, "bf16", "bf16"):
        handle = make_handle(device, heads=heads, query_dtype=BF16 if query == "bf16" else FP8, push=push)
        assert handle.pushes == (device != "cpu" and push is None)
        shape = {} if device == "cpu" else {"query_len": 4, "forced": (0, 1)}  # One kernel to compile.
        calls = [draw_step(seed, heads, device, cache=cache, query=query, **shape) for seed in range(steps)]
        for step, call in enumerate(calls):
            time.sleep(0.01 * (step % dist.get_world_size() == dist.get_rank()))
            dispatch.op("index_score_push_cp", **call, handle=handle)
        for call in calls:
            assert_scores_of_one_device(call)


def graph_replay(device):
    handle, shape = make_handle(device), {"query_len": 4, "forced": (0, 1), "max_seq_len": MAX_SEQ_LEN}
    call = draw_step(0, 1, device, lengths=[MAX_SEQ_LEN] * 3, **shape)
    dispatch.warmup("index_score_push_cp", **call, handle=handle)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dispatch.ops.index_score_push_cp(**call, handle=handle)
    for lengths in [MAX_SEQ_LEN, 0, 129], [5, 1000, 2049]:
        call["seq_lens"].copy_(torch.tensor(lengths))
        call["score"].fill_(-7.0)
        graph.replay()
        assert_scores_of_one_device(call)


def disagreement():
    with pytest.raises(ValueError, match=r"must agree on max_tokens, but gave \[8, 9"):
        make_handle(max_tokens=8 + dist.get_rank())
    with pytest.raises(ValueError, match="heads is 0, but must be at least 1"):
        make_handle(heads=0)
    with pytest.raises(ValueError, match="push needs GPUs"):
        make_handle(push=True)


def calls_that_do_not_fit():
    call = draw_step(3, 1, lengths=[700, 300], query_len=2)
    for terms, complaint in [
        ({"heads": 2}, "q_idx has 1 heads of .* made for 2"),
        ({"query_dtype": BF16}, "made for 1 of torch.bfloat16"),
        ({"max_tokens": 3}, "q_idx has 4 rows, but the handle has room for 3"),
        ({"max_seq_len": 699}, "max_seq_len is 700, but the handle has room for 699"),
    ]:
        with pytest.raises(ValueError, match=f"index_score_push_cp: .*{complaint}"):
            dispatch.ops.index_score_push_cp(**call, handle=make_handle(**terms))
    assert (call["score"] == -7.0).all()


def subgroup():
    """The ranks of a group need not be those of the world."""
    group = dist.new_group([1, 2])
    if dist.get_rank() in (1, 2):
        call = draw_step(5, 1)
        dispatch.ops.index_score_push_cp(**call, handle=make_handle(group=group))
        assert_scores_of_one_device(call)
    else:
        with pytest.raises(ValueError, match="not a rank of the group"):
            make_handle(group=group)


def stall():
    """Stay alive and silent for twice the timeout."""
    time.sleep(2 * SHORT_TIMEOUT)


def lose_a_rank(lose, device="cpu"):
    """Rank 1 is lost after a good step. The others must get an error, and the test's limit catches a hang."""
    call = draw_step(5, 1, device, query_len=4, forced=(0, 1))
    dispatch.warmup("index_score_decode", **call)
    dist.barrier()
    handle = make_handle(device, dist.new_group(timeout=timedelta(seconds=SHORT_TIMEOUT)))
    dispatch.warmup("index_score_push_cp", **call, handle=handle)
    dist.barrier()
    dispatch.ops.index_score_push_cp(**call, handle=handle)
    assert_scores_of_one_device(call)
    dist.barrier()
    if dist.get_rank() == 1:
        return lose()
    timed_out = "Timed out" if (lose, device) == (stall, "cpu") else None
    with pytest.raises(RuntimeError, match=timed_out):
        dispatch.ops.index_score_push_cp(**call, handle=handle)
        call["score"].cpu()
    return handle  # After a CUDA error, freeing symmetric memory would abort the process.
