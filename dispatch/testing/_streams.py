"""The runs that only a CUDA or ROCm device has: on a side stream, and from a graph."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ._tolerance import Outputs
from ._trial import Trial


def on_streams(
    trial: Trial, launch: Callable[[], None], captured_with: Mapping[str, list[int]], *, capture: bool
) -> list[tuple[str, Outputs]]:
    """Each way of running, with the outputs that it left."""
    with _side_stream(trial.device):
        runs = [("on a side stream", trial.run(launch))]
        if capture:
            with _other_metadata(trial, captured_with), trial.undone():
                launch()  # The warm-up that an engine does, which may tempt a backend to remember values.
                graph = _captured(launch)
            # The second replay finds the scratch memory as the first one left it.
            for replay in "first", "second":
                runs.append(
                    (f"in the {replay} replay of a graph with rewritten metadata", trial.run(graph.replay))
                )
    return runs


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(_stream_of(device)):
        try:
            yield
        finally:
            torch.cuda.synchronize(device)


@contextmanager
def _other_metadata(trial: Trial, values: Mapping[str, list[int]]) -> Iterator[None]:
    metadata = {
        name: (tensor, tensor.clone())
        for name, tensor in trial.arguments.items()
        if isinstance(tensor, Tensor) and tensor.dtype in (torch.int32, torch.int64, torch.bool)
    }
    try:
        for name, (tensor, _) in metadata.items():
            tensor.copy_(torch.tensor(values.get(name, 0)))
        yield
    finally:
        for tensor, saved in metadata.values():
            tensor.copy_(saved)


def _captured(launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Without `torch.cuda.graph`, which empties the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        launch()
    finally:
        with warnings.catch_warnings(action="ignore"):  # A call with no rows leaves the graph empty.
            graph.capture_end()
    return graph
