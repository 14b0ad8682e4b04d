"""Score a decode step across ranks, each of which owns one index head.

    torchrun --standalone --nproc-per-node=4 examples/context_parallel.py

It takes a GPU for each rank, or runs on the CPU if there is none.
"""

import os

import torch
import torch.distributed as dist

import dispatch

FP8 = torch.float8_e4m3fn
LENGTHS, QUERY_LEN, MAX_SEQ_LEN, TOP_K = [16000, 300, 9000], 4, 16384, 16


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    tokens, blocks = len(LENGTHS) * QUERY_LEN, MAX_SEQ_LEN // 128
    handle = dispatch.ContextParallel(heads=1, max_tokens=tokens, max_seq_len=MAX_SEQ_LEN, device=device)

    torch.manual_seed(0)  # The cache and the table are the same on every rank.
    cache = torch.randn(len(LENGTHS) * blocks, 128, 128).to(device, FP8)
    table = torch.randperm(len(cache)).view(-1, blocks).to(device)
    seq_lens = torch.tensor(LENGTHS, device=device)
    torch.manual_seed(1 + dist.get_rank())  # The queries are those of this rank's head.
    q = torch.randn(tokens, 1, 128).to(device, FP8)

    score, alone = torch.zeros(2, 1, tokens, blocks, device=device)
    batch = table, seq_lens, 0, 1, QUERY_LEN, MAX_SEQ_LEN
    dispatch.ops.index_score_push_cp(q, cache, score, *batch, handle)
    best = torch.empty(1, tokens, TOP_K, dtype=torch.int32, device=device)
    dispatch.ops.index_topk_decode(score, best, seq_lens, max_seq_len=MAX_SEQ_LEN, query_len=QUERY_LEN)

    dispatch.ops.index_score_decode(q, cache, alone, *batch)
    torch.testing.assert_close(score, alone)
    print(f"rank {dist.get_rank()}: the same scores as one device; blocks {best[0, 0].tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
