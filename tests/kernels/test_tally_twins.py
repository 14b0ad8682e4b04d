"""The PTX helpers of Step5's top-k agree with the plain twins that other vendors and the interpreter run."""

import pytest
import torch

if not (torch.cuda.is_available() and torch.version.cuda):
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import triton
import triton.language as tl
from dispatch_backends.common.step5 import tally


@triton.jit
def _apply_both(values, out, DEPTH: tl.constexpr, THREADS: tl.constexpr):
    TILE: tl.constexpr = DEPTH * THREADS
    place = tally.places(DEPTH, THREADS)
    tile, words = tl.load(values + place), tl.load(values + tl.arange(0, THREADS)).to(tl.uint32)
    bins, marks, numbers = tile & (TILE - 1), tally.count_bits(words), 100 * tl.arange(0, THREADS)
    firsts, scores = 5 + tl.cumsum(marks, 0) - marks, tile.to(tl.float32, bitcast=True)
    listed = (place >= 5) & (place < 5 + tl.sum(marks))
    for twin in tl.static_range(2):
        if twin:
            low, high = tally.extremes_plain(tile, tile)
            running, total = tally.running_sum_plain(marks)
            one, counts = tally.announce_plain(tile, place == 777), tally.histogram_plain(bins)
            ids, signs = (
                tally.list_bits_plain(words, numbers, firsts, DEPTH),
                tally.not_below_plain(scores, 0.0),
            )
        else:
            low, high = tally.extremes(tile, tile)
            running, total = tally.running_sum(marks)
            one, counts = tally.announce(tile, place == 777), tally.histogram(bins)
            ids, signs = tally.list_bits(words, numbers, firsts, DEPTH), tally.not_below(scores, 0.0)
        results = low, high, running[None, :], total, one, counts, tl.where(listed, ids, -1), signs
        for index in tl.static_range(len(results)):
            tl.store(out + (twin * len(results) + index) * TILE + place, results[index])


@pytest.mark.parametrize(("depth", "threads"), [(4, 256), (8, 256)])
def test_ptx_and_plain_twins_agree(depth, threads):
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(-(2**31), 2**31, (5, depth * threads), generator=generator).int().cuda()
    sparse = draws[0] & draws[1] & draws[2] & draws[3] & draws[4]
    for values in draws[0], sparse, torch.full_like(sparse, -1):
        out = values.new_zeros(2, 8, len(values))
        _apply_both[(1,)](values, out, depth, threads, num_warps=threads // 32)
        assert torch.equal(*out)
