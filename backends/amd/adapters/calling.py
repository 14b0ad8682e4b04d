"""AITER's signatures move between releases, and its kernels trust their metadata."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatch.arguments import INT32_MAX


class AiterFunction:
    """One function of the installed AITER, which is called by keyword."""

    def __init__(self, module: Any, name: str, keywords: str) -> None:
        self._function: Callable[..., Any] | None = getattr(module, name, None)
        self.parameters = inspect.signature(self._function).parameters if self._function else {}
        required = {name for name, each in self.parameters.items() if each.default is each.empty}
        fits = required <= set(keywords.split()) <= set(self.parameters)
        found = f"takes ({', '.join(self.parameters)})" if self._function else "does not exist"
        self.misfit = None if fits else f"the installed AITER does not fit: its {name} {found}"

    def __call__(self, like: Tensor, /, **arguments: Any) -> None:
        """On the device of `like`. AITER launches on the current one."""
        function: Any = self._function
        with torch.cuda.device(like.get_device()):
            function(**arguments)


def bounded(metadata: Tensor, highest: int) -> Tensor:
    """A contiguous int32 copy, in which no value can lead a kernel outside its tensors."""
    return metadata.clamp(0, highest).int().contiguous()


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def has_32_bit_strides(*tensors: Tensor) -> bool:
    return all(stride <= INT32_MAX for tensor in tensors for stride in tensor.stride())
