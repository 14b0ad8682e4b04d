"""A Triton driver for a simulated card. Triton must not have been imported as an interpreter."""

import contextlib
import struct
from unittest import mock

import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.kernels.offline import CARDS

_FORMATS = {"ptr": "Q", "i64": "q", "i32": "i", "float": "f"}
_SCRATCH_POINTERS = 0, 0


class Runtime:
    def __init__(self, card):
        self._card, self.utils = card, self

    @contextlib.contextmanager
    def installed(self):
        with mock.patch.object(triton.runtime.driver, "_active", self):
            yield

    def get_current_device(self):
        return self._card.index

    def get_current_target(self):
        return GPUTarget(*CARDS[self._card.arch].target)

    def get_device_properties(self, device):
        return {"max_shared_mem": CARDS[self._card.arch].shared_bytes}

    def load_binary(self, name, binary, shared, device):
        """A module, a function, registers, spills, and the most threads."""
        return binary, name, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter, leave, *arguments):
            with open(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.llir")) as file:
                kernel = self._card.kernel(file.read())
            given = zip(arguments, source.signature.values(), strict=True)
            values = [
                *tree_leaves([value for value, kind in given if kind != "constexpr"]),
                *_SCRATCH_POINTERS,
            ]
            kinds = kernel.module.parameters.kinds
            packed = [
                struct.pack(_FORMATS[kind.scalar], value) for kind, value in zip(kinds, values, strict=True)
            ]
            self._card.launch(kernel, (x, y, z), 64 * metadata.num_warps, packed, metadata.shared, stream)

        return launch
