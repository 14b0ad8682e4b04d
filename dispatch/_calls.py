"""The entry points that take an op by name."""

from typing import Any

from ._registry import OPS, find_op
from ._selection import Explanation


def op(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op on the best backend for its tensors' device. `dispatch.ops` documents each one."""
    call = (OPS.get(name) or find_op(name)).call
    return call(*args, **kwargs) if kwargs else call(*args)  # Even an empty `**` copies a dict.


def explain(name: str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Check a call and say which backend would take it, and why no other. Runs nothing."""
    declared = find_op(name)
    device, args, kwargs = declared.check(*args, **kwargs)
    return declared.route(device).explain(args, kwargs)


def warmup(name: str, /, *args: Any, **kwargs: Any) -> None:
    """Compile what calls like this one will need, at any batch size or length. Runs nothing."""
    declared = find_op(name)
    device, args, kwargs = declared.check(*args, **kwargs)
    declared.warm_up(declared.route(device).choose(args, kwargs), args, kwargs)
