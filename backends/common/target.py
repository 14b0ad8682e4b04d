"""What a kernel may ask about the card that it is being compiled for, whatever card this machine has."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from .launch import INTERPRETED


def _question(answer: Callable[[Any], bool]) -> Callable[[], tl.constexpr]:
    """`answer` gets the compiler's options. In the interpreter, every answer is no."""

    def ask(_semantic: Any = None) -> tl.constexpr:
        return tl.constexpr(not INTERPRETED and answer(_semantic.builder.options))

    return ask if INTERPRETED else tl.core.builtin(ask)


has_ptx = _question(lambda options: options.backend_name == "cuda")
has_little_shared_memory = _question(lambda options: options.arch in ("sm89", "sm120"))
"""99 KiB for a program, where Hopper has 227."""
