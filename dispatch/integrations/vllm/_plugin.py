"""The `vllm.general_plugins` entry point. vLLM calls it in every process, its workers too."""

import functools
import inspect
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ... import ops
from ..._device import describe
from ..._environment import is_set
from ..._selection import backend_of_process, named_backend
from ...arguments import ArgumentError
from . import _imports, _minimax_m3, _step5

Function = Callable[..., Any]

REPLACED: dict[str, tuple[ModuleType, list[str]]] = {
    "vllm.models.minimax_m3.common.ops.index_topk": (
        _minimax_m3,
        [
            "minimax_m3_index_decode",
            "minimax_m3_index_decode_score",
            "minimax_m3_index_score",
            "minimax_m3_index_topk",
        ],
    ),
    "vllm.models.step5.nvidia.ops.indexer_norm_rope": (_step5, ["indexer_norm_rope"]),
    "vllm.models.step5.nvidia.ops.summary_update": (_step5, ["update_verify"]),
    "vllm.models.step5.nvidia.ops.sparse_indexer_scores": (
        _step5,
        ["decode_summary_scores", "paged_mqa_logits_sm90"],
    ),
    "vllm.models.step5.nvidia.ops.sparse_indexer": (_step5, ["select_regions"]),
    "vllm.models.qwen4_exp.common.ops.ple": (ops, ["ple_ngram_ids", "ple_gate", "ple_conv"]),
}
"""By vLLM's module: where the adapters are, and the names that they share with its functions."""

_FASTER_ON = "sm_90"
"""The one architecture on which the adapters have been timed beside vLLM."""
_LEAST_ELEMENTS = {"minimax_m3_index_topk": 2**23}
"""With a smaller first argument, the adapter's own launches cost more than its op saves."""

logger = logging.getLogger("vllm.dispatch")  # A child of vLLM's logger, so it is shown wherever that is.


def register() -> None:
    """Does nothing without `DISPATCH_VLLM=1`."""
    if is_set("DISPATCH_VLLM"):
        _install()


@functools.cache
def _install() -> None:
    """vLLM's models are not imported here: that is slow, and may start CUDA before vLLM forks."""
    replaced = []
    for module, (_, names) in REPLACED.items():
        if _imports.exists(module):
            _imports.after_import(module, _replace_functions)
            replaced += names
        else:
            logger.warning("kernel-dispatch leaves %s alone: this vLLM has no %s", ", ".join(names), module)
    # A warning, because vLLM may load its plugins before it turns on lesser messages.
    logger.warning("kernel-dispatch replaces, as vLLM imports them: %s", ", ".join(replaced) or "nothing")


def _replace_functions(module: ModuleType) -> None:
    adapters, names = REPLACED[module.__name__]
    for name in names:
        theirs, ours = getattr(module, name, None), getattr(adapters, name)
        if not inspect.isfunction(theirs):
            logger.warning("kernel-dispatch leaves %s alone: %s has no such function", name, module.__name__)
        elif (found := _parameters(theirs)) != (needed := _parameters(ours)):
            logger.warning("kernel-dispatch leaves %s alone: it takes %s, and not %s", name, found, needed)
        else:
            _imports.rebind("vllm", theirs, replacement_for(name, ours, theirs))


def _parameters(function: Function) -> inspect.Signature:
    """The signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def replacement_for(name: str, ours: Function, theirs: Function) -> Function:
    """Ours if it takes the call and is faster, or a backend is named. Ours refuses before it writes."""
    first, least_elements = next(iter(_parameters(ours).parameters)), _LEAST_ELEMENTS.get(name, 0)
    refused = False

    @functools.wraps(theirs)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        nonlocal refused
        tensor = args[0] if args else kwargs.get(first)
        if _is_faster(tensor, least_elements) or named_backend.get() or backend_of_process():
            try:
                return ours(*args, **kwargs)
            except ArgumentError as refusal:
                if not refused:
                    logger.info("kernel-dispatch leaves some calls of %s to vLLM: %s", name, refusal)
                refused = True
        return theirs(*args, **kwargs)

    replacement.adapter = ours  # type: ignore[attr-defined]
    return replacement


def _is_faster(tensor: object, least_elements: int) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.numel() >= least_elements
        and describe(tensor.device).arch == _FASTER_ON
    )
