"""One rank's share of a context-parallel decode step, beside the whole scan. It needs one GPU.

python benchmarks/rank_share.py
"""

from functools import partial

import torch
from dispatch_backends.common.minimax_m3.score_decode import index_score_decode, score_shard

from dispatch.bench._timing import device_microseconds
from dispatch.bench.workloads import minimax_m3
from dispatch.distributed import Shard

RANKS, REQUESTS, CONTEXT, QUERY_LEN = 4, 32, 2**17, 4
ARGUMENT_SETS = 8


def main() -> None:
    device = torch.device("cuda")
    for cache in "nvfp4", "fp8":
        scans, shares = [], []
        for _ in range(ARGUMENT_SETS):
            with device:
                q, pool, score, *batch = minimax_m3.index_score_decode(
                    cache, REQUESTS, CONTEXT, 1, QUERY_LEN
                ).args
                buffers = torch.empty(RANKS, 1, len(q), score.shape[2] // RANKS)
                offsets = torch.arange(RANKS) * buffers.stride(0)
            shard = Shard(q.repeat(1, RANKS, 1), 1, RANKS, buffers.unbind(), offsets)
            scans.append(partial(index_score_decode, q, pool, score, *batch))
            shares.append(partial(score_shard, shard, pool, *batch))
        scan, share = device_microseconds(scans, device), device_microseconds(shares, device)
        print(f"{cache}: scan {scan:.1f} µs, share of {RANKS} {share:.1f} µs, ratio {share / scan:.3f}")


if __name__ == "__main__":
    main()
