"""Each op's one tolerance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

from torch import Tensor

from ..formats import bits
from .expectations import Exact

Outputs = Mapping[str, Tensor]
"""By name: the arguments that an op writes, and its results as "result", "result[0]", "result[1].active"."""


@dataclass(frozen=True)
class Answer:
    """What the reference made of a call."""

    arguments: SimpleNamespace
    before: Outputs
    after: Outputs

    def changed_rows(self, name: str, axis: int = -1) -> Tensor:
        return (bits(self.after[name]) != bits(self.before[name])).any(axis)


Rule = Callable[[Answer], Mapping[str, Exact]]


@dataclass(frozen=True)
class Tolerance:
    statement: str = "exact"
    rule: Rule = lambda answer: {}
    overwritten: tuple[str, ...] = ()

    def expectations(self, answer: Answer) -> dict[str, Exact]:
        return {name: Exact(want=want) for name, want in answer.after.items()} | dict(self.rule(answer))


_TOLERANCES: dict[str, Tolerance] = {}


def tolerance(statement: str, *ops: str, overwritten: tuple[str, ...] = ()) -> Callable[[Rule], Rule]:
    """State the ops' tolerance. The rule gives an expectation for each output that need not be exact.

    `overwritten` names the arguments that the ops write but never read. They are poisoned before a run.
    """

    def register(rule: Rule) -> Rule:
        _TOLERANCES.update(dict.fromkeys(ops, Tolerance(statement, rule, overwritten)))
        return rule

    return register


def tolerance_of(op: str) -> Tolerance:
    return _TOLERANCES.get(op, Tolerance())
