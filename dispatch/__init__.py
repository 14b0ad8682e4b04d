"""Sparse-attention indexer and PLE ops, run on the best backend for the tensors' device."""

from . import ops
from ._backend import Backend, Implementation
from ._calls import explain, op, warmup
from ._declaration import declare
from ._device import Device
from ._errors import BackendError, DispatchWarning
from ._registry import backends, hookimpl
from ._selection import Explanation, registered, use
from .distributed import ContextParallel

__all__ = [
    "Backend",
    "BackendError",
    "ContextParallel",
    "Device",
    "DispatchWarning",
    "Explanation",
    "Implementation",
    "backends",
    "declare",
    "explain",
    "hookimpl",
    "op",
    "ops",
    "registered",
    "use",
    "warmup",
]
