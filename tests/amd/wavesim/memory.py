"""Global memory and LDS. Each access gives the addresses of the lanes that take part, as a flat array."""

import collections
import ctypes

import numpy as np

from .formats import Fault

_NOBODY, _SEVERAL = -1, -2


class GlobalMemory:
    """The process's own memory, of which a kernel may touch only what was granted."""

    def __init__(self):
        self._ranges = set()
        self.bytes_read = collections.Counter()
        """By the address of the tensor."""

    def grant(self, address, size):
        self._ranges.add((address, size))

    def read(self, addresses, size):
        data = np.empty((len(addresses), size), np.uint8)
        for lanes, window, offsets in self._located(addresses, size, "read"):
            data[lanes] = window[offsets]
            self.bytes_read[window.ctypes.data] += len(offsets) * size
        return data

    def write(self, addresses, data):
        for lanes, window, offsets in self._located(addresses, data.shape[1], "write"):
            window[offsets] = data[lanes]

    def _located(self, addresses, size, access):
        """For each tensor: the lanes inside it, its every run of `size` bytes, and the runs they want."""
        outside = np.ones(len(addresses), bool)
        for start, length in self._ranges:
            lanes = outside & (addresses >= start) & (addresses + size <= start + length)
            if lanes.any():
                outside &= ~lanes
                memory = (ctypes.c_char * length).from_address(start)
                window = np.ndarray((length - size + 1, size), np.uint8, memory, strides=(1, 1))
                yield lanes, window, addresses[lanes] - start
        if outside.any():
            raise Fault(f"a {access} of {size} bytes at {addresses[outside][0]:#x} is outside every tensor")


class HiddenArguments:
    """What the runtime appends to a kernel's arguments. Only the grid, which comes first, has a model."""

    def __init__(self, grid):
        self._bytes = np.array(grid, np.uint32).view(np.uint8)

    def read(self, addresses, size):
        return self._bytes[addresses.astype(np.int64)[:, None] + np.arange(size)]


class Lds:
    """That of every workgroup. It starts as 0xFF, and notes who touched each byte since the last barrier."""

    def __init__(self, groups, size):
        self._bytes = np.full((groups, size), 0xFF, np.uint8)
        self._writers, self._readers = np.full((2, groups, size), _NOBODY, np.int8)

    def read(self, groups, waves, addresses, size):
        cells = self._visit(groups, waves, addresses, size, self._readers, self._writers)
        return self._bytes.take(cells)

    def write(self, groups, waves, addresses, data):
        self._bytes.put(
            self._visit(groups, waves, addresses, data.shape[1], self._writers, self._readers), data
        )

    def add(self, groups, waves, addresses, values):
        """Atomic, in the order of the lanes. Returns what each found there."""
        cells = self._visit(groups, waves, addresses, values.itemsize, self._writers, self._readers)
        words, places = self._bytes.reshape(-1).view(values.dtype), cells[:, 0] // values.itemsize
        order = places.argsort(kind="stable")
        earlier = values[order].cumsum(dtype=values.dtype) - values[order]
        before = words[places]
        before[order] += earlier - earlier[places[order].searchsorted(places[order])]
        np.add.at(words, places, values)
        return before

    def barrier(self, groups):
        self._writers[groups] = self._readers[groups] = _NOBODY

    def _visit(self, groups, waves, addresses, size, visitors, rivals):
        """Waves may write one byte together, as Triton does with copies of a value."""
        addresses, capacity = addresses.astype(np.uint32).astype(np.int64), self._bytes.shape[1]
        if (addresses + size > capacity).any():
            raise Fault(f"LDS address {addresses.max()} is past the {capacity} bytes of the kernel")
        cells = (groups * capacity + addresses)[:, None] + np.arange(size)
        waves = np.repeat(waves.astype(np.int8)[:, None], size, 1)
        rival, earlier = rivals.take(cells), visitors.take(cells)
        if ((rival != _NOBODY) & (rival != waves)).any():
            raise Fault("an LDS race: one wave reads what another writes, with no barrier between them")
        visitors.put(cells, waves)
        visitors.put(
            cells[(visitors.take(cells) != waves) | (earlier != _NOBODY) & (earlier != waves)], _SEVERAL
        )
        return cells
