"""`index_score_push_cp` across real processes, joined by gloo on loopback."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.distributed import ranks

LIMIT_SECONDS = 240
EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def be_rank(store, rank, count, stages):
    os.environ.update(LOOPBACK, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    torch.set_num_threads(1)
    try:
        ranks.join(store, rank, count)
        _kept = [stage() for stage in stages]
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A group that has lost a rank cannot be shut down in order.


@pytest.fixture
def exit_codes(tmp_path):
    """Runs the stages on each of `count` processes. A code is None if its process hangs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dispatch.testing"])

    def run(count, *stages):
        arguments = [(tmp_path / "store", rank, count, stages) for rank in range(count)]
        processes = [context.Process(target=be_rank, args=each) for each in arguments]
        deadline = time.monotonic() + LIMIT_SECONDS
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        return codes

    return run


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_ranks_get_the_scores_of_one_device(exit_codes, count):
    assert exit_codes(count, ranks.many_steps) == [0] * count


def test_bad_terms_and_calls_are_refused_on_every_rank(exit_codes):
    assert exit_codes(3, ranks.disagreement, ranks.calls_that_do_not_fit, ranks.subgroup) == [0] * 3


def test_a_killed_rank_is_reported(exit_codes):
    assert exit_codes(3, partial(ranks.lose_a_rank, die)) == [0, -signal.SIGKILL, 0]


def test_a_stalled_rank_times_out(exit_codes):
    assert exit_codes(2, partial(ranks.lose_a_rank, ranks.stall)) == [0, 0]


@needs_gpu
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_on_one_gpu_push_scores(exit_codes, count):
    stages = partial(ranks.many_steps, "cuda"), partial(ranks.graph_replay, "cuda")
    assert exit_codes(count, *stages) == [0] * count


@needs_gpu
def test_ranks_on_one_gpu_use_collectives(exit_codes):
    assert exit_codes(2, partial(ranks.many_steps, "cuda", push=False)) == [0, 0]


@needs_gpu
def test_a_push_to_a_stalled_rank_times_out(exit_codes):
    assert exit_codes(2, partial(ranks.lose_a_rank, ranks.stall, "cuda")) == [0, 0]


def test_the_example_runs_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", EXAMPLE],
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=LIMIT_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the same scores as one device") == 2
