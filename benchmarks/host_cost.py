"""What dispatching costs the host, beside a bare `torch.library` op with the same arguments.

    python benchmarks/host_cost.py [--device cuda]

Both run a kernel that does nothing, with a new `max_seq_len` on every call. The last lines have the cost of
each further call within one compiled graph.
"""

import argparse
import itertools
import time
from collections.abc import Callable

import torch

import dispatch

GOAL = 1.25
"""The most that a dispatched call may cost, checks included, in bare `torch.library` calls."""
CALLS, ROUNDS = 500, 301
CACHES = {"nvfp4": torch.uint8, "fp8": torch.float8_e4m3fn}
LIMIT = 131_072
CALLS_IN_A_GRAPH = 16


def do_nothing(*_: object) -> None:
    pass


def arguments(cache_dtype: torch.dtype, sliced: bool, device: str) -> tuple[torch.Tensor, ...]:
    """If `sliced`, the cache is one layer of a pool and the scores are part of a larger buffer."""
    copies = 2 if sliced else 1
    with torch.device(device):
        return (
            torch.empty(128, 1, 128, dtype=torch.float8_e4m3fn),
            torch.empty(4, copies, 128, 72 if cache_dtype == torch.uint8 else 128, dtype=cache_dtype)[:, 0],
            torch.empty(1, 128, copies * LIMIT // 128)[..., : LIMIT // 128],
            torch.empty(32, LIMIT // 128, dtype=torch.int32),
            torch.empty(32, dtype=torch.int32),
        )


def callers(tensors: tuple[torch.Tensor, ...]) -> dict[str, Callable[[int], object]]:
    q, cache, score, table, lengths = tensors
    bare = torch.ops.host_cost.score.default
    return {
        "torch.library": lambda n: bare(q, cache, score, table, lengths, 0, 1, 4, n),
        "dispatch.op": lambda n: dispatch.op(
            "index_score_decode", q, cache, score, table, lengths, 0, 1, 4, n
        ),
        "dispatch.ops": lambda n: dispatch.ops.index_score_decode(
            q, cache, score, table, lengths, 0, 1, 4, n
        ),
    }


def microseconds(calls: dict[str, Callable[[int], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The fastest round of each. The rounds take turns, so that a busy machine slows all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            for max_seq_len in range(LIMIT - CALLS, LIMIT):
                call(max_seq_len)
            best[name] = min(best[name], (time.perf_counter() - start) * 1e6 / CALLS)
    return best


def within_a_graph(call: Callable[[int], object]) -> float:
    def compiled(calls: int) -> Callable[[int], object]:
        return torch.compile(lambda n: [call(n - i) for i in range(calls)], fullgraph=True, dynamic=True)

    times = microseconds({"one": compiled(1), "more": compiled(1 + CALLS_IN_A_GRAPH)}, rounds=5)
    return (times["more"] - times["one"]) / CALLS_IN_A_GRAPH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    library = torch.library.Library("host_cost", "DEF")
    library.define(
        "score(Tensor q, Tensor cache, Tensor(a!) score, Tensor table, Tensor lengths,"
        " int init_blocks, int local_blocks, int query_len, SymInt max_seq_len) -> ()"
    )
    library.impl("score", do_nothing, torch.device(device).type.upper())
    with dispatch.registered(dispatch.Backend("no-op", 1000, {"index_score_decode": do_nothing})):
        for (cache, dtype), sliced in itertools.product(CACHES.items(), (False, True)):
            times = microseconds(callers(arguments(dtype, sliced, device)))
            layout = "sliced" if sliced else "packed"
            for name, cost in times.items():
                print(f"{cache:6}{layout:8}{name:15}{cost:5.2f} µs {cost / times['torch.library']:5.2f}x")
        print(f"goal: at most {GOAL}x")
        for name, call in callers(arguments(torch.uint8, False, device)).items():
            print(f"{'compiled':14}{name:15}{within_a_graph(call):5.2f} µs")


if __name__ == "__main__":
    main()
