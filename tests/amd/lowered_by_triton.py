"""Checks of the simulator against a compiler that its authors tested on the hardware.

Triton's lowering assumes the real lane layout of each instruction, so a wrong model gives wrong numbers.
Each function runs in a process where Triton compiles, and returns the intrinsics that it has proved.
"""

import re

import torch
import triton
import triton.language as tl
from dispatch_backends.common.launch import AlignedView, KernelSettings, Launcher


@triton.jit
def _product(first: AlignedView, second: AlignedView, out: AlignedView, S: tl.constexpr):
    row, inner = tl.arange(0, 64), tl.arange(0, 128)
    left = tl.load(first.ptr + row[:, None] * 128 + inner)
    right = tl.load(second.ptr + row * 128 + inner[:, None])
    if left.dtype == tl.uint8:
        left, right = left.to(tl.float8e4b8, bitcast=True), right.to(tl.float8e4b8, bitcast=True)
    tl.store(out.ptr + row[:, None] * 64 + row, tl.dot(left, right))


@triton.jit
def _across_lanes(values: AlignedView, out: AlignedView, S: tl.constexpr):
    place = tl.arange(0, 512)
    loaded = tl.load(values.ptr + place)
    tl.store(out.ptr + place, tl.cumsum(loaded))
    tl.store(out.ptr + 512 + place, tl.cumsum(loaded.reshape(32, 16), 0).reshape(512))
    tl.store(out.ptr + 1024 + place, loaded - tl.max(loaded))


def _run(card, kernel, *tensors):
    launcher = Launcher(kernel, KernelSettings(), num_warps=2)
    with card.plugged_in(card.triton):
        launcher((1, 1, 1), tensors)
    (compiled,) = launcher._compiled.values()
    return set(re.findall(r"@llvm\.amdgcn\.([\w.]+)", compiled.asm["llir"]))


def product(card, element):
    fp8 = torch.float8_e4m3fnuz if card.arch == "gfx942" else torch.float8_e4m3fn
    dtype = {"fp8": fp8, "f16": torch.float16, "bf16": torch.bfloat16}[element]
    (first, second), out = torch.randint(-4, 5, (2, 64, 128)).float(), torch.empty(64, 64)
    carrier = torch.uint8 if dtype == torch.float8_e4m3fnuz else dtype
    used = _run(card, _product, first.to(dtype).view(carrier), second.to(dtype).view(carrier), out)
    assert torch.equal(out, first @ second.T)
    return used


def across_lanes(card):
    values, out = torch.randperm(512).float(), torch.empty(3, 512)
    used = _run(card, _across_lanes, values, out)
    sums = values.cumsum(0), values.view(32, 16).cumsum(0).flatten()
    assert torch.equal(out, torch.stack([*sums, values - 511]))
    return used
