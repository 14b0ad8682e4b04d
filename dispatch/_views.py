"""While tracing, a mutated view travels as its base tensor and a geometry: `[offset, *sizes, *strides]`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.copy.default


def base_of(tensor: Tensor | None) -> tuple[Tensor | None, list[int]]:
    """The geometry is empty for a tensor that is its own base."""
    base = getattr(tensor, "_base", None)
    if base is None:
        base = getattr(tensor, "_inference_mode_base", None)
    if tensor is None or base is None or base.dtype != tensor.dtype:
        return tensor, []
    return base, [tensor.storage_offset() - base.storage_offset(), *tensor.shape, *tensor.stride()]


def view_of(base: Tensor, geometry: Sequence[int]) -> Tensor:
    if not geometry:
        return base
    offset, *layout = geometry
    rank = len(layout) // 2
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)


def hides_its_base(tensor: Tensor | None) -> bool:
    """`.view(dtype)` and `.detach()` keep no link to their source, and Inductor misplaces writes to them."""
    base, _ = base_of(tensor)
    return isinstance(base, FunctionalTensor) and not base.is_base_tensor()


def is_tied_to_a_copy(tensor: Tensor | None) -> bool:
    """Inductor swaps a `clone` or `copy_` for its source. Mutating either side then loses the offset."""
    base, _ = base_of(tensor)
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
