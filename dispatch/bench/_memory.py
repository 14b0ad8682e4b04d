"""Measures the scratch memory of a call."""

import itertools
import os

import torch

from ._timing import Launch


def extra_bytes(launch: Launch, device: torch.device) -> int:
    """The most that torch held for the call, beyond its arguments and its result."""
    if device.type == "cpu":
        return _extra_bytes_on_cpu(launch)
    torch.accelerator.reset_peak_memory_stats(device)
    _result = launch()
    return torch.accelerator.max_memory_allocated(device) - torch.accelerator.memory_allocated(device)


def _extra_bytes_on_cpu(launch: Launch) -> int:
    """The CPU allocator keeps no statistics, but it tells the profiler of every change."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints two lines for every measurement.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        _result = launch()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = [0, *itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return max(held) - held[-1]
