"""The parity kit: checks any backend against the reference."""

from . import tolerances
from ._compare import Agreement, compare_call

__all__ = ["Agreement", "compare_call", "tolerances"]
