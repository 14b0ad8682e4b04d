"""The parity kit: checks any backend against the reference. It needs neither pytest nor Hypothesis."""

from . import cases, expectations, layouts, tolerances
from ._case import Case, Size, Skip, case_table, cases_of, make_case
from ._compare import Agreement, compare_call
from ._draw import Draw
from ._harness import check_case
from ._matrix import Cell, Outcome, Target, cells, targets
from ._tolerance import Answer, tolerance, tolerance_of

__all__ = [
    "Agreement",
    "Answer",
    "Case",
    "Cell",
    "Draw",
    "Outcome",
    "Size",
    "Skip",
    "Target",
    "case_table",
    "cases",
    "cases_of",
    "cells",
    "check_case",
    "compare_call",
    "expectations",
    "layouts",
    "make_case",
    "targets",
    "tolerance",
    "tolerance_of",
    "tolerances",
]
