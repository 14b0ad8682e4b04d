"""The real kernels in a serving process: beside another thread, and over many steps."""

import gc
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from small_calls import OPS, bits, on_gpu, specified

import dispatch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error::dispatch.DispatchWarning"),
    pytest.mark.parametrize("op", OPS),
]
STEPS, SETTLING_STEPS, CONCURRENT_CALLS = 1000, 100, 8
BUSY_CYCLES = 10**8


def test_two_threads_on_two_streams_share_nothing(op):
    """Both streams are held up until all their calls are queued, so that the kernels do run together."""
    batches = [
        [on_gpu(op, *sizes) for _ in range(CONCURRENT_CALLS + 1)] for sizes in [(2, 270_000), (1, 300_000)]
    ]
    alone = [bits(specified(op, dispatch.op(op, **calls[-1]), calls.pop())) for calls in batches]
    released, barrier = torch.cuda.Event(), threading.Barrier(len(batches))
    torch.cuda._sleep(BUSY_CYCLES)
    released.record()

    def serve(calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            released.wait()
            barrier.wait()
            results = [dispatch.op(op, **named) for named in calls]
            return [bits(specified(op, *pair)) for pair in zip(results, calls, strict=True)]

    with ThreadPoolExecutor(len(batches)) as threads:
        for want, outcomes in zip(alone, threads.map(serve, batches), strict=True):
            assert all(outcome == want for outcome in outcomes)


def held():
    """Bytes on the device, Python's objects, and the resident bytes of the process."""
    torch.cuda.synchronize()
    gc.collect()
    sys._clear_type_cache()  # It keeps a few thousand names alive.
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.cuda.memory_allocated(), sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")


def test_after_one_warmup_steps_compile_nothing_and_hold_no_memory(op):
    draw = random.Random(0)

    def serve(steps):
        for _ in range(steps):
            requests, length = int(2 ** draw.uniform(0, 8.2)), int(2 ** draw.uniform(4, 13))
            dispatch.op(op, **on_gpu(op, requests, length))

    dispatch.warmup(op, **on_gpu(op))
    with mock.patch("triton.compile", side_effect=AssertionError("compiled after the warm-up")):
        serve(SETTLING_STEPS)
        before = held()
        serve(STEPS)
        device_bytes, objects, resident_bytes = (now - then for now, then in zip(held(), before, strict=True))
    print(f"{op} grew by {device_bytes=} {objects=} {resident_bytes=}")
    assert device_bytes == 0 and objects < STEPS // 4 and resident_bytes < 2**24
