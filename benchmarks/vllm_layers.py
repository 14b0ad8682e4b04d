"""One layer's calls in each kind of serving step: vLLM's functions beside what `DISPATCH_VLLM=1` puts there.

    python benchmarks/vllm_layers.py [--family FAMILY] [--check-only]

It needs a Hopper GPU and vLLM 0.33. The exit status is 1 if the results differ, eagerly or in a CUDA graph.
"""

import argparse
import importlib
import logging
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm_steps import STEPS, Layer, Step

from dispatch._table import format_table, number
from dispatch.bench._timing import device_microseconds, eager_microseconds
from dispatch.integrations.vllm._plugin import REPLACED, replacement_for
from dispatch.testing._bits import snapshot
from dispatch.testing.expectations import FLIPPED_SHARE, Exact, Rounded

FAMILIES = "minimax_m3", "step5", "ple"
LAYERS = 4
"""They take turns, each with data of its own."""
GPU = torch.device("cuda", 0)
HEADER = "family", "step", "vLLM graph µs", "ours", "vLLM eager µs", "ours", "swapped ids", "results"


def both_sides() -> tuple[SimpleNamespace, SimpleNamespace]:
    theirs, ours = {}, {}
    for module, (adapters, names) in REPLACED.items():
        for name in names:
            theirs[name] = getattr(importlib.import_module(module), name)
            ours[name] = replacement_for(name, getattr(adapters, name), theirs[name])
    return SimpleNamespace(**theirs), SimpleNamespace(**ours)


def build_layer(family: str, step: Step) -> Layer:
    module = importlib.import_module(f"vllm_steps.{family}")
    with GPU:
        return module.layer(step)


def outputs_of(build: Callable[[], Layer], functions: SimpleNamespace, in_graph: bool) -> dict[str, Tensor]:
    torch.manual_seed(0)
    layer = build()
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = layer(functions)
        graph.replay()
    else:
        outputs = layer(functions)
    return {name: snapshot(tensor) for name, tensor in outputs.items()}


def compare(got: dict[str, Tensor], want: dict[str, Tensor]) -> tuple[float, list[str]]:
    """The largest share of selected ids that differ, as those of near-equal scores may, and the faults."""
    swapped, faults = 0.0, []
    for name, tensor in want.items():
        if name.startswith("selected"):
            ordered, ids = tensor.sort().values, got[name].sort().values
            nearest = torch.searchsorted(ordered, ids).clamp(max=ordered.shape[-1] - 1)
            swapped = max(swapped, float((ordered.gather(-1, nearest) != ids).float().mean()))
        else:
            rule = (
                Rounded(want=tensor, dtype=tensor.dtype) if tensor.is_floating_point() else Exact(want=tensor)
            )
            faults.append(rule.judge(name, got[name]).mismatch)
    faults.append(f"{swapped:.1%} of the selected ids differ" if swapped > FLIPPED_SHARE else None)
    return swapped, list(filter(None, faults))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--family", choices=FAMILIES, action="append")
    parser.add_argument("--check-only", action="store_true", help="time nothing")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    sides, rows = both_sides(), []
    for family in arguments.family or FAMILIES:
        for name, step in STEPS.items():
            build = partial(build_layer, family, step)
            want = outputs_of(build, sides[0], in_graph=False)
            (eager, eager_faults), (graph, graph_faults) = (
                compare(outputs_of(build, sides[1], in_graph), want) for in_graph in (False, True)
            )
            layers = [] if arguments.check_only else [build() for _ in range(LAYERS)]
            times = [
                timer([partial(layer, functions) for layer in layers], GPU) if layers else None
                for timer in (device_microseconds, eager_microseconds)
                for functions in sides
            ]
            verdict = "; ".join(dict.fromkeys(eager_faults + graph_faults)) or "agree"
            rows.append([family, name, *map(number, times), f"{max(eager, graph):.2%}", verdict])
            print(*rows[-1], file=sys.stderr, flush=True)
    print(f"{torch.cuda.get_device_name(GPU)}, per layer\n{format_table(HEADER, rows)}")
    return 0 if all(row[-1] == "agree" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
