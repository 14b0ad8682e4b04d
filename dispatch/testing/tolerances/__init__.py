"""The tolerance of each built-in op, and the cells that its contract leaves unspecified."""

from . import minimax_m3, ple, step5

__all__ = ["minimax_m3", "ple", "step5"]
