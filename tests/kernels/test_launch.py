"""The launcher must never reuse a kernel that was compiled for other tensors."""

import itertools
from unittest import mock

import torch
import triton
import triton.language as tl
from dispatch_backends.common.launch import AlignedView, KernelSettings, Launcher
from triton.backends.compiler import GPUTarget


@triton.jit
def _kernel(tensor: AlignedView, S: tl.constexpr):
    pass


def test_tensors_share_a_kernel_exactly_if_they_compile_alike():
    launcher, pairs = Launcher(_kernel, KernelSettings()), set()
    launcher._compiled = mock.Mock(get=lambda key: key)
    layouts = [strides for rank in range(4) for strides in itertools.product((0, 1, 4, 8, 48), repeat=rank)]
    dtypes = torch.uint8, torch.bfloat16, torch.float32
    with (
        mock.patch("dispatch_backends.common.launch.ASTSource", lambda _, *described: repr(described)),
        mock.patch("triton.compile", lambda source, *_: source),
    ):
        for dtype, strides, offset in itertools.product(dtypes, layouts, (0, 1, 4, 8)):
            tensor = torch.empty(16, dtype=dtype).as_strided((1,) * len(strides), strides, offset)
            key, views = launcher._prepare(0, [tensor])
            assert views == [(tensor.data_ptr(), strides)]
            pairs.add((key, launcher.compile([tensor], GPUTarget("cuda", 90, 32))))
    keys, sources = map(set, zip(*pairs, strict=True))
    assert len(keys) == len(sources) == len(pairs) == len(dtypes) * 4 * 2  # Ranks, then aligned or not.
