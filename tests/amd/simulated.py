"""Cards that run the amd backend's own host code on CPU tensors, and its kernels in the wave simulator."""

import contextlib
import dataclasses
import functools
import os
import types
from unittest import mock

import torch
from dispatch_backends import amd

import dispatch
from dispatch.distributed import Shard
from tests.amd import wavesim

_COMPUTE_UNITS = 1
"""So few that a wave of a small case has several pages."""
_STREAM = 0x5EA


class Card:
    _first = None

    def __init__(self, arch):
        self.arch, self.index = arch, int(arch.removeprefix("gfx"))
        self.kernel = functools.cache(functools.partial(wavesim.Kernel, arch=arch))
        self.memory, self.is_current = None, False

    @functools.cached_property
    def flydsl(self):
        from tests.amd import flydsl_runtime

        return flydsl_runtime.Runtime(self)

    @functools.cached_property
    def triton(self):
        from tests.amd import triton_runtime

        return triton_runtime.Runtime(self)

    @contextlib.contextmanager
    def plugged_in(self, runtime):
        """All tensors pass for this card's. Kernels may touch those whose address the host takes."""
        self.memory = wavesim.GlobalMemory()
        properties = types.SimpleNamespace(
            gcnArchName=f"{self.arch}:sramecc+:xnack-", multi_processor_count=_COMPUTE_UNITS
        )
        with (
            runtime.installed(),
            mock.patch.object(torch.version, "hip", "simulated"),
            mock.patch.object(Shard, "__new__", self._shard),
            mock.patch.multiple(
                torch.Tensor, get_device=lambda _: self.index, data_ptr=lambda t: self._grant(t)
            ),
            mock.patch.multiple(
                torch.cuda,
                current_device=self._current,
                device=self._made_current,
                get_device_properties=lambda _: properties,
            ),
            mock.patch.multiple(
                torch._C,
                create=True,
                _cuda_getDevice=self._current,
                _cuda_getCurrentRawStream={self.index: _STREAM}.get,
            ),
        ):
            yield

    def launch(self, kernel, grid, threads, arguments, lds, stream):
        assert self.is_current and stream == _STREAM, "a launch went to another card or stream"
        kernel.launch(grid, threads, arguments, self.memory, lds)

    def backend(self):
        """With the Triton kernels only where Triton can compile them.

        It cannot while it interprets, and it keeps the FP8 conversions of a process's first AMD target.
        """
        Card._first = Card._first or self
        compiles = Card._first is self and "TRITON_INTERPRET" not in os.environ
        runtimes = {"fly": "flydsl"} | ({"common": "triton"} if compiles else {})
        ops = {}
        for op, implementations in amd.dispatch_backend().ops.items():
            for implementation in implementations:
                for package in runtimes.keys() & implementation.name.split("."):
                    ops.setdefault(op, []).append(self._hosted(implementation, runtimes[package]))
        return dispatch.Backend(f"amd-{self.arch}", -1, ops, _needs_a_cpu)

    def _hosted(self, implementation, runtime):
        """A warm-up calls `run` too, so it needs no wrapper of its own."""

        def run(*args, **kwargs):
            with self.plugged_in(getattr(self, runtime)):
                implementation.imported().run(*args, **kwargs)

        return dataclasses.replace(implementation, run=run)

    def _current(self):
        """Until the host code switches to this card, another one is current."""
        return self.index if self.is_current else 0

    def _made_current(self, index):
        return mock.patch.object(self, "is_current", index == self.index)

    def _shard(self, kind, *fields):
        """A kernel reaches the scores of other ranks by offsets."""
        shard = kind._make(fields)
        for scores in shard.scores:
            self._grant(scores)
        return shard

    def _grant(self, tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        if tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            self.memory.grant(address, (last + 1) * tensor.itemsize)
        return address


def _needs_a_cpu(device):
    return None if device.type == "cpu" else "the simulator runs on the CPU"


CARDS = GFX942, GFX950 = [Card(arch) for arch in amd.ARCHITECTURES]
