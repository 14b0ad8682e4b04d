"""While tracing, a mutated view travels as its base and a geometry: `[dtype, offset, *sizes, *strides]`."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from .arguments import BF16, FP8, FP16, FP32, INT32, INT64, UINT8

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.copy.default
_DTYPES = None, BF16, FP16, FP32, FP8, UINT8, INT32, INT64
"""A geometry names one by its place, so saved graphs depend on the order. None is the base's own."""


def base_of(tensor: Tensor | None) -> tuple[Tensor | None, list[int | torch.SymInt]]:
    """The tensor that Inductor can safely be given to mutate, or None if there is no such tensor.

    The geometry is empty for a tensor that is its own base.
    """
    base = None if tensor is None else _root(tensor)
    if tensor is None or base is None or _is_tied_to_a_copy(base):
        return None, []
    if base is tensor:
        return base, []
    dtype = None if tensor.dtype == base.dtype else tensor.dtype
    start = base.storage_offset() * base.itemsize
    if dtype not in _DTYPES or start % tensor.itemsize:
        return None, []
    offset = tensor.storage_offset() - start // tensor.itemsize
    return base, [_DTYPES.index(dtype), offset, *tensor.shape, *tensor.stride()]


def view_of(base: Tensor, geometry: Sequence[int]) -> Tensor:
    if not geometry:
        return base
    place, offset, *layout = geometry
    rank, dtype = len(layout) // 2, _DTYPES[place]
    if dtype is not None:  # Of no length, so that it suits any dtype.
        base = base.as_strided((0,), (1,)).view(dtype)
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)


def _root(tensor: Tensor) -> Tensor | None:
    """The graph's input or intermediate that `tensor` is a view of, if it is still alive."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    for linked in tensor, tensor._base, tensor._inference_mode_base:
        if isinstance(linked, FunctionalTensor) and linked.is_base_tensor():
            return linked
    # `.view(dtype)` and `.detach()` keep no link to their source, but they do share its storage.
    storage = tensor.elem.untyped_storage()
    alive = (found for found in gc.get_referrers(FunctionalTensor) if type(found) is FunctionalTensor)
    return next((t for t in alive if t.is_base_tensor() and t.elem.untyped_storage() is storage), None)


def _is_tied_to_a_copy(base: Tensor) -> bool:
    """Inductor swaps a `clone` or `copy_` for its source. Mutating either side then loses the offset."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(base, FunctionalTensor):
        return False
    traced = get_proxy_slot(base.from_functional(), mode.tracer, None)
    if traced is None:
        return False
    node, offset = traced.proxy.node, base.storage_offset()
    may_be_offset = isinstance(offset, torch.SymInt) or offset != 0
    return node.target in _COPIES or (may_be_offset and _is_copied(node))


def _is_copied(node: torch.fx.Node) -> bool:
    return any(
        user.target in _COPIES or (getattr(user.target, "is_view", False) and _is_copied(user))
        for user in node.users
    )
