"""Times calls, in microseconds. Every figure is a median."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch

Launch = Callable[[], object]

_SAMPLES, _HOST_SAMPLES, _LEAST_SAMPLES = 15, 100, 3
_PATIENCE_SECONDS = 0.2
"""After this long, a slow call gets no more than the least number of samples."""
_ROUND_MICROSECONDS = 20_000
"""A slow call needs fewer turns in a round: caches and launches are a small part of its time."""


def device_microseconds(launches: Sequence[Launch], device: torch.device) -> float:
    """The time of one call, when the calls take turns. On a GPU they are replayed from a CUDA graph."""
    launches[0]()
    turns = _ROUND_MICROSECONDS / _wall_clock(launches[:1], device)
    launches = launches[: max(1, int(turns))]
    for launch in launches[1:]:
        launch()
    if device.type != "cuda" or _waits_for_the_gpu(launches[0]):
        return eager_microseconds(launches, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [launch() for launch in launches]  # Kept, so that no two calls write the same memory.
    return _median(partial(_replay, graph), _SAMPLES) / len(results)


def eager_microseconds(launches: Sequence[Launch], device: torch.device) -> float:
    """The time of one call by the clock, until the device has finished."""
    return _median(partial(_wall_clock, launches, device), _SAMPLES) / len(launches)


def host_microseconds(launch: Launch, device: torch.device) -> float:
    """How long an eager call keeps the CPU, while the device works on."""
    microseconds = _median(partial(_wall_clock, [launch], torch.device("cpu")), _HOST_SAMPLES)
    _synchronize(device)
    return microseconds


def _median(sample: Callable[[], float], count: int) -> float:
    deadline, samples = time.perf_counter() + _PATIENCE_SECONDS, list[float]()
    while len(samples) < (count if time.perf_counter() < deadline else _LEAST_SAMPLES):
        samples.append(sample())
    return statistics.median(samples)


def _wall_clock(launches: Sequence[Launch], device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for launch in launches:
        launch()
    _synchronize(device)
    return (time.perf_counter() - start) * 1e6


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # The GPU is busy with this one while the host queues the timed one.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _waits_for_the_gpu(launch: Launch) -> bool:
    """Such a call cannot be captured. The reference's prefill ops read their lengths."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            launch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
