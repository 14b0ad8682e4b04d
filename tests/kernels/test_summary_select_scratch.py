"""`summary_select_prefill` needs at most 256 MiB beyond its arguments and its result. This needs no GPU."""

import torch

from tests.kernels import offline

SIZES = [(1, 1, 1), (500, 1, 2**17), (8192, 4, 2**17), (8192, 1, 2**14), (2**16, 4, 1024), (40, 1, 2**24)]
"""Tokens, groups and capacity."""


def scratch_bytes(tokens, groups, capacity):
    """Buffers of one size count once, since each window frees its own."""
    with torch.device("meta"):
        arguments = {
            "query": torch.empty(tokens, groups, 8, 256, dtype=torch.float8_e4m3fn),
            "weights": torch.empty(tokens, groups, 8),
            "mean": torch.empty(9, 8, 256, dtype=torch.uint8),
            "block_table": torch.empty(1, -(-capacity // 8), dtype=torch.int32),
            "query_start_loc": torch.empty(2, dtype=torch.int32),
            "seq_lens": torch.empty(1, dtype=torch.int32),
        }
    given = {tensor.nbytes for tensor in arguments.values()}
    given.add(tokens * groups * (min(1024, capacity) + 1) * 8)
    launches = offline.launches(
        "nvidia", "summary_select_prefill", arguments | {"capacity": capacity, "topk": 1024}
    )
    return sum({tensor.untyped_storage().nbytes() for _, tensors in launches for tensor in tensors} - given)


def test_scratch_is_bounded_at_any_size():
    with offline.compiler("sm_90") as process:
        used = {size: process.submit(scratch_bytes, *size).result() for size in SIZES}
    assert all(0 < scratch <= 256 * 2**20 for scratch in used.values()), used
