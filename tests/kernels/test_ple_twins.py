"""The PLE kernels' PTX helpers agree with the plain twins that other vendors and the interpreter run."""

import pytest
import torch

if not (torch.cuda.is_available() and torch.version.cuda):
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

import triton
import triton.language as tl
from dispatch_backends.common.ple import ptx

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@triton.jit
def convert(values, wide, scaled, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + place)
    tl.store(wide + place, ptx.widen(x))
    tl.store(scaled + place, ptx.narrow(ptx.widen(x) * 1.5, x.dtype))


@triton.jit
def silu_both_ways(values, native, plain):
    place = tl.program_id(0) * 512 + tl.arange(0, 512)
    x = tl.load(values + place).to(tl.float32)
    tl.store(native + place, ptx.silu(x))
    tl.store(plain + place, ptx.silu_plain(x))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype).cuda()


@pytest.mark.parametrize("block", [128, 512], ids=["one-a-thread", "pairs"])
def test_conversions_of_every_value(dtype, block):
    values = every_value(dtype)
    wide, scaled = torch.empty_like(values, dtype=torch.float32), torch.empty_like(values)
    convert[(len(values) // block,)](values, wide, scaled, block)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(wide, values.float(), **exactly)
    torch.testing.assert_close(scaled, (values.float() * 1.5).to(dtype), **exactly)


def test_silu_of_every_value(dtype):
    values = every_value(dtype)
    native, plain = torch.empty(2, len(values)).cuda()
    silu_both_ways[(len(values) // 512,)](values, native, plain)
    torch.testing.assert_close(native, plain, rtol=1e-6, atol=1e-35, equal_nan=True)
