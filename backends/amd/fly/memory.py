"""Loads and stores, by 64-bit byte address."""

from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.expr import rocdl
from flydsl.expr.typing import T

from .integers import greatest, least

_STREAMING = 2
"""The `nt` bit of a buffer load: the line is not worth keeping in the caches."""


class View(NamedTuple):
    """A tensor inside a kernel. Its strides are 64-bit, so no offset built from them overflows."""

    address: fx.Int64
    strides: list[fx.Int64]
    """In bytes."""
    dtype: Any


def address_of(view: View, *index: fx.Int32) -> fx.Int64:
    offsets = (fx.Int64(place) * stride for place, stride in zip(index, view.strides, strict=False))
    return sum(offsets, view.address)


def store(address: fx.Int64, value: fx.Numeric) -> None:
    _pointer(type(value), address).store(value)


def load(view: View, *index: fx.Int32) -> fx.Numeric:
    return view.dtype(_pointer(view.dtype, address_of(view, *index)).load())


def load_clamped(view: View, highest: fx.Int32 | int, *index: fx.Int32) -> fx.Int32:
    """An int32 or int64 entry, brought into [0, highest]."""
    return fx.Int32(least(greatest(load(view, *index), 0), view.dtype(highest)))


def load_words(address: fx.Int64) -> fx.Vector:
    """16 bytes, at any alignment."""
    return fx.Vector(_pointer(fx.Uint8, address).load(T.vec(16, T.i8))).bitcast(fx.Int32)


def buffer(address: fx.Int64, size: fx.Int32) -> Any:
    """A range that is the same for the whole wave. A load past its end gives 0, and touches no memory."""
    return rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(_pointer(fx.Uint8, address), size))


def load_from(source: Any, kind: Any, offset: fx.Int32, base: int = 0, *, streaming: bool = False) -> Any:
    """`base` costs no vector register, but only `offset` is checked against the range."""
    return rocdl.raw_ptr_buffer_load(kind, source, offset, fx.Int32(base), _STREAMING if streaming else 0)


def shared_words(pointer: fx.Pointer, byte: fx.Int32, count: int) -> fx.Pointer:
    """`count` words of LDS, which must be aligned to their size."""
    kind = fx.PointerType.get(T.i32, fx.AddressSpace.Shared, 4 * count)
    return fx.inttoptr(kind, fx.Int32(fx.ptrtoint(pointer)) + byte)


def _pointer(dtype: Any, address: fx.Int64) -> fx.Pointer:
    return fx.inttoptr(fx.PointerType.get(dtype.ir_type, fx.AddressSpace.Global, dtype.width // 8), address)
