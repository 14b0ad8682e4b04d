"""The PTX helpers that unpack NVFP4 agree with the plain twins that other vendors and the interpreter run."""

import pytest
import torch

if not (torch.cuda.is_available() and torch.version.cuda):
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import triton
import triton.language as tl
from dispatch_backends.common import ptx


@triton.jit
def pick_both_ways(words, native, plain):
    place = tl.program_id(0) * 256 + tl.arange(0, 256)
    low, high = tl.load(words + place).to(tl.uint32), tl.load(words + 2**16 + place).to(tl.uint32)
    selector = place.to(tl.uint32)
    tl.store(native + place, ptx.pick_bytes(low, high, selector))
    tl.store(plain + place, ptx.pick_bytes_plain(low, high, selector))


@triton.jit
def scale_both_ways(scales, native, plain, FIRST: tl.constexpr):
    FACTORS: tl.constexpr = (0.0, 0.5, 1.0, 1.5) if FIRST else (2.0, 3.0, 4.0, 6.0)
    place = tl.arange(0, 256)
    scale = tl.load(scales + place)
    tl.store(native + place, ptx.scale_to_fp8(scale, FACTORS))
    tl.store(plain + place, ptx.scale_to_fp8_plain(scale, FACTORS))


@triton.jit
def take_parts(words, low_bytes, upper_halves):
    place = tl.arange(0, 1024)
    word = tl.load(words + place).to(tl.uint32)
    tl.store(low_bytes + place, ptx.low_byte(word))
    tl.store(upper_halves + place, ptx.upper_half(word))


def test_parts_of_a_word():
    words = torch.randint(2**32, (1024,), generator=torch.manual_seed(0)).cuda()
    low_bytes, upper_halves = words.new_empty(2, 1024)
    take_parts[(1,)](words, low_bytes, upper_halves)
    assert torch.equal(low_bytes, words & 0xFF)
    assert torch.equal(upper_halves, words >> 16)


def test_pick_bytes_for_every_selector():
    words = torch.randint(-(2**31), 2**31, (2, 2**16), generator=torch.manual_seed(0)).int().cuda()
    native, plain = torch.empty_like(words)
    pick_both_ways[(256,)](words, native, plain)
    assert torch.equal(native, plain)


@pytest.mark.parametrize("first", [True, False])
def test_scale_to_fp8_for_every_scale(first):
    scales = torch.arange(256).byte().view(torch.float8_e4m3fn).half().cuda()
    native, plain = torch.empty(2, 256, dtype=torch.int32).cuda()
    scale_both_ways[(1,)](scales, native, plain, first)
    assert torch.equal(native[~scales.isnan()], plain[~scales.isnan()])
