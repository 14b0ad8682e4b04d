"""The time from `import dispatch` until a model's ops are warm: with an empty Triton cache, then a full one.

    python benchmarks/start_up.py [minimax_m3 step5 ple]

Importing torch, starting CUDA and making the arguments are not counted, since an engine has done them.
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time

import torch

MODELS = {
    "minimax_m3": [
        ("index_cache_insert", "nvfp4", 32),
        ("index_select_decode", "nvfp4", 8, 4096, 1, 1),
        ("index_select_decode", "nvfp4", 8, 4096, 1, 4),
        ("index_select_prefill", "nvfp4", 256, 4096, 1),
    ],
    "step5": [
        ("indexer_norm_rope", 32, 1),
        ("indexer_norm_rope", 32, 1, True),
        ("summary_update", 8, 4),
        ("summary_scores_decode", 8, 4096, 1, 1),
        ("summary_scores_decode", 8, 4096, 1, 4),
        ("topk_regions", 8, 4096),
        ("summary_select_prefill", 256, 4096, 1),
    ],
    "ple": [
        ("ple_ngram_ids", 8, 4),
        ("ple_gate_conv", "decode", 8, 1),
        ("ple_gate_conv", "spec", 8, 4),
        ("ple_gate_conv", "prefill", 2, 128),
    ],
}
"""The workloads of prefill, decode and speculative decode."""


def start(model: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    torch.zeros((), device="cuda")
    began = time.perf_counter()
    import dispatch  # Here, because it is part of the time.

    seconds = time.perf_counter() - began
    workloads = importlib.import_module(f"dispatch.bench.workloads.{model}")
    for op, *shape in MODELS[model]:
        with torch.device("cuda"):
            call = getattr(workloads, op)(*shape)
        began = time.perf_counter()
        dispatch.warmup(op, *call.args, **call.kwargs)
        seconds += time.perf_counter() - began
    return seconds


def main() -> None:
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as cache:
            for kind in "cold", "cached":
                with multiprocessing.get_context("fork").Pool(1) as process:
                    print(f"{model} {kind}: {process.apply(start, (model, cache)):.1f} s", flush=True)


if __name__ == "__main__":
    main()
